"""What a lookup may ask for, and the default vectors that stand in for rows."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import ConfigError
from deltadeck.mirror.version import Ids, Table

Vector = float | Sequence[float] | NDArray[Any]
Default = Vector | Mapping[str, Vector] | None


class BadLookup(ConfigError, LookupError):
    """A lookup names an unknown table, or ids that are not its rows."""


def as_ids(ids: Any, name: str) -> Ids:
    """The ids as the kernels take them, in their own shape."""
    try:
        array = np.asarray(ids)
    except (ValueError, TypeError) as error:
        raise BadLookup(f"the ids for {name} are not an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise BadLookup(f"the ids for {name} are {array.dtype}; give integers of up to 64 bits")
    if array.dtype == np.uint64:  # Still out of range, but not negative.
        array = np.minimum(array, np.iinfo(np.int64).max)
    return np.require(array, np.int64, ("C", "A", "W"))


def unknown(name: str, names: Collection[str], step: int) -> BadLookup:
    if name in names:
        return BadLookup(f"{name} has no rows to look up; ask for it whole, as a dense weight")
    nearest = difflib.get_close_matches(str(name)[:200], names, 3, 0)
    return BadLookup(
        f"step {step} has no table {name!r:.200} to serve (optimizer state is never served);"
        + (f" the nearest are {', '.join(nearest)}" if nearest else " it has none at all")
    )


def outside(table: Table, row: int, step: int) -> BadLookup:
    return BadLookup(
        f"{table.name} has rows 0 to {len(table.matrix) - 1} at step {step}, so no row {row};"
        " correct the id, or configure a default vector"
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

    def row(self, table: Table) -> NDArray[np.uint8]:
        """The bytes of a table's default row: zeros if none is configured."""
        row, vector = np.zeros(table.shape[1:], table.array_dtype), self.vector(table.name)
        if vector is not None:
            if vector.shape not in ((), row.shape):
                raise BadLookup(
                    f"the default vector has shape {vector.shape} but rows of {table.name} have"
                    f" {row.shape}; give a number, or a dict with a vector for each table"
                )
            row[...] = vector
        return row.reshape(-1).view(np.uint8)
