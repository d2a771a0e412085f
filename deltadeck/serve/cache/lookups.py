"""What a lookup may ask for, and the default vectors that stand in for rows."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import ConfigError
from deltadeck.mirror.version import Ids, LocalTable
from deltadeck.serve.cache import kernels

Vector = float | Sequence[float] | NDArray[Any]
Default = Vector | Mapping[str, Vector] | None


class BadLookup(ConfigError, LookupError):
    """A lookup names an unknown table, or ids that are not its rows."""


def as_ids(ids: Any, name: str) -> Ids:
    """The ids as the kernels take them, in their own shape. A uint64 keeps its bits."""
    try:
        array = np.asarray(ids)
    except (ValueError, TypeError) as error:
        raise BadLookup(f"the ids for {name} are not an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise BadLookup(f"the ids for {name} are {array.dtype}; give integers of up to 64 bits")
    return np.require(array, np.int64, ("C", "A", "W"))


class Bags(NamedTuple):
    """How a lookup's rows are pooled."""

    pooling: int
    offsets: Ids
    size: int
    """The number of bags. With one offset more than that, the last is where the last bag ends."""
    weights: NDArray[Any] | None


def check_pooling(name: str, pooling: Any, ids: Any, offsets: Any, weights: Any) -> str:
    """The pooling that is meant, if arrays or tensors of these shapes allow it."""
    pooling = "sum" if pooling is None else pooling
    if pooling not in ("sum", "mean"):
        raise BadLookup(f'the pooling for {name} is {pooling!r:.50}; write "sum" or "mean"')
    if ids.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise BadLookup(
            f"cannot pool ids of shape {tuple(ids.shape)} for {name}; give flat ids with flat"
            " offsets, or a row of ids for each bag and no offsets"
        )
    if weights is not None and (pooling != "sum" or weights.shape != ids.shape):
        raise BadLookup(
            f"the weights for {name} have shape {tuple(weights.shape)} and the pooling is"
            f' "{pooling}"; give one weight for each id, {tuple(ids.shape)}, and "sum"'
        )
    return str(pooling)


def as_bags(
    name: str,
    ids: Ids,
    offsets: Ids | None,
    pooling: Any,
    weights: NDArray[Any] | None,
    include_last_offset: bool = False,
) -> Bags:
    """The bags that `embedding_bag` would make. The kernel checks the offsets' values."""
    mean = check_pooling(name, pooling, ids, offsets, weights) == "mean"
    if offsets is None:
        offsets, include_last_offset = np.arange(len(ids)) * ids.shape[1], False
    size = len(offsets) - include_last_offset
    if size < 0 or (ids.size and not len(offsets)):
        raise bad_offsets(name, ids.size)
    return Bags(kernels.MEAN if mean else kernels.SUM, offsets.ravel(), size, weights)


def bad_offsets(name: str, count: int) -> BadLookup:
    return BadLookup(
        f"the offsets for {name} must begin with 0, never fall, and stay within its {count} ids"
    )


def cannot_pool(table: LocalTable) -> BadLookup:
    return BadLookup(f"{table.name} is of {table.dtype}; only 16- to 64-bit floats can be pooled")


def unknown(name: str, names: Collection[str], step: int) -> BadLookup:
    if name in names:
        return BadLookup(f"{name} has no rows to look up; ask for it whole, as a dense weight")
    nearest = difflib.get_close_matches(str(name)[:200], names, 3, 0)
    return BadLookup(
        f"step {step} has no table {name!r:.200} to serve (optimizer state is never served);"
        + (f" the nearest are {', '.join(nearest)}" if nearest else " it has none at all")
    )


class Defaults:
    """A number or a vector for all tables, or one for each of some tables."""

    def __init__(self, default: Default) -> None:
        given: Mapping[Any, Any] = default if isinstance(default, Mapping) else {None: default}
        try:
            self._vectors = {k: np.asarray(v, float) for k, v in given.items() if v is not None}
        except (ValueError, TypeError):
            raise ConfigError(
                f"default is {default!r}; give a number, a vector, or a dict of those by table"
            ) from None

    def vector(self, name: str) -> NDArray[np.float64] | None:
        return self._vectors.get(name, self._vectors.get(None))

    def row(self, table: LocalTable) -> NDArray[np.uint8]:
        """The bytes of a table's default row: zeros if none that fits is configured."""
        row, vector = np.zeros(table.shape[1:], table.array_dtype), self.vector(table.name)
        if vector is not None and vector.shape in ((), row.shape):
            with np.errstate(all="ignore"):  # A table of integers may never need its default.
                row[...] = vector
        return row.reshape(-1).view(np.uint8)

    def check(self, table: LocalTable) -> bool:
        """True if a table has a default vector. One that does not fit is an error."""
        vector = self.vector(table.name)
        if vector is not None and vector.shape not in ((), table.shape[1:]):
            raise BadLookup(
                f"the default vector has shape {vector.shape} but rows of {table.name} have"
                f" {table.shape[1:]}; give a number, or a dict with a vector for each table"
            )
        return vector is not None


def outside(table: LocalTable, id_: int, raw: bool, step: int) -> BadLookup:
    if raw:
        lack = f"has no row for the id {id_} at step {step} (or several have that id)"
    else:
        lack = f"has rows 0 to {len(table.matrix) - 1} at step {step}, so no row {id_}"
    return BadLookup(f"{table.name} {lack}; correct the id, or configure a default vector")
