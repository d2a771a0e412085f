"""The wording of errors about a model that differs from its checkpoint."""

import difflib
from collections.abc import Collection, Sequence
from typing import Protocol

_LISTED = 8
WARM_START = "start a new run from it with init_from=deltadeck.WarmStart(...)"


class Form(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def way_out(name: str, remedy: str = "make it as it was") -> str:
    return f'{remedy}, exclude "{name.partition(".")[0]}", or {WARM_START}'


def difference(name: str, live: Form, stored: Form, step: int) -> str:
    """Say how a tensor's shape or dtype differs from the checkpoint's."""
    if live.shape == stored.shape:
        ours, theirs = f"dtype {live.dtype}", stored.dtype
    elif live.shape and stored.shape and live.shape[1:] == stored.shape[1:]:
        ours, theirs = f"{live.shape[0]:,} rows", f"{stored.shape[0]:,}"
    else:
        ours, theirs = f"shape {live.shape}", str(stored.shape)
    return f"{name} has {ours} but step {step} has {theirs}"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more if names else "nothing"


def nearest(name: str, names: Collection[str]) -> str:
    """List these names, those most like `name` first."""
    close = difflib.get_close_matches(name, list(names), _LISTED)
    return listed([*close, *(other for other in names if other not in close)])
