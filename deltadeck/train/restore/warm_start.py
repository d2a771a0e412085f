"""`deltadeck.WarmStart`: how a new run takes over the tensors of an earlier one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.errors import ConfigError
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import check_step
from deltadeck.train.restore.patterns import check_patterns


class WarmStart:
    """For `Checkpointer(init_from=...)`. It is used only while the run's own store is empty.

    It takes the tensors of modules, bare tensors, and each parameter's optimizer state. Steps
    count from 0, and all else stays the program's. A table may have grown, or be gone.

    Args:
        uri: The store to start from.
        step: A step or a tag there. By default, its newest checkpoint.
        rename: Maps prefixes of the checkpoint's names to today's, as {"model.a": "model.b"}.
        new: Globs or prefixes of today's tensors that the checkpoint need not have.
        exclude: Globs or prefixes of tensors, or names of optimizers, to leave as they are.
        rows: For each table whose rows were renumbered or dropped, every row's old number, or -1.
        cast: Whether to convert tensors that were saved in another dtype.
    """

    def __init__(
        self,
        uri: Uri,
        step: int | str | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        new: Iterable[str] = (),
        exclude: Iterable[str] = (),
        rows: Mapping[str, Any] | None = None,
        cast: bool = False,
    ) -> None:
        self.uri, self.step, self.cast = open_store(uri).uri, check_step(step), cast
        self.new, self.exclude = check_patterns(new, "new"), check_patterns(exclude, "exclude")
        pairs = _check_mapping(rename, "rename")
        check_patterns(list(pairs.values()), "a value of rename")
        self.rename = {old.removesuffix("."): own.removesuffix(".") for old, own in pairs.items()}
        self.rows = {
            name: _check_rows(name, numbers)
            for name, numbers in _check_mapping(rows, "rows").items()
        }

    def __repr__(self) -> str:
        return f"WarmStart({self.uri!r}, {self.step!r})"


def _check_mapping(value: Mapping[str, Any] | None, argument: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{argument} is a {type(value).__name__}; give a dict, keyed by names")
    check_patterns(list(value or ()), f"a key of {argument}")
    return value or {}


def _check_rows(name: str, numbers: Any) -> NDArray[np.int64]:
    advice = "give a sequence of whole numbers: each row's old number, or -1 for a new row"
    try:
        array = np.asarray(numbers.detach().cpu() if torch.is_tensor(numbers) else numbers)
    except (TypeError, ValueError) as error:
        raise ConfigError(f'rows["{name}"] cannot be read ({error}); {advice}') from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f'rows["{name}"] is {array.ndim}-dimensional {array.dtype}; {advice}')
    array = array.astype(np.int64, copy=False)
    if array.min(initial=0) < -1:
        raise ConfigError(f'rows["{name}"] holds {array.min()}; {advice}')
    return array
