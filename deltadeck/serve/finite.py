"""Keeps a checkpoint in which a served tensor has gone NaN or infinite from being served."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deltadeck.mirror.version import LocalTable, Version
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format.floats import nonfinite_rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Matrix
from deltadeck.verify.tables import box_of

_SCAN_BYTES = 1 << 20


class BadRow(NamedTuple):
    """A row that holds a NaN or an infinity."""

    table: LocalTable
    row: int


class FiniteCheck:
    """Reads each row once: a whole table when it is new, and after that the rows that change."""

    def __init__(self) -> None:
        self._finite_rows: dict[int, int] = {}
        """For each table's identity, how many of the first rows of its file are finite."""
        self._exempt: set[int] = set()
        self._witnesses: dict[str, BadRow] = {}

    def bad_rows(self, catalog: Catalog, version: Version) -> list[BadRow]:
        """One row of each tensor that is not finite, though it was when the run began."""
        found = []
        for table in version.tables.values():
            row = None if table.identity in self._exempt else self._first_bad_row(version, table)
            if row is not None and _began_so(catalog, BadRow(table, row)):
                self._exempt.add(table.identity)
            elif row is not None:
                found.append(BadRow(table, row))
        self._witnesses |= {bad.table.name: bad for bad in found}
        return found

    def still_bad(self, catalog: Catalog, wanted: dict[str, list[Shard]]) -> BadRow | None:
        """A row that was bad in another checkpoint and is so in this one, which is a cheap test."""
        known = [bad for name, bad in self._witnesses.items() if name in wanted]
        for bad in sorted(known, key=lambda bad: bad.table.matrix.size):
            if _is_bad_in(catalog, wanted[bad.table.name], bad):
                return bad
            del self._witnesses[bad.table.name]
        return None

    def note(self, version: Version, bad: list[BadRow]) -> None:
        """The files are about to hold this version, of which `bad_rows` found these."""
        tables = {table.identity: len(table.matrix) for table in version.tables.values()}
        self._finite_rows = tables | {each.table.identity: 0 for each in bad}
        self._exempt &= tables.keys()

    def _first_bad_row(self, version: Version, table: LocalTable) -> int | None:
        patch, start = version.patches.get(table.name), self._finite_rows.get(table.identity, 0)
        if patch and (places := next(_bad_rows(table, patch.rows), None)) is not None:
            return int(patch.ids[places[0]])
        for rows in _bad_rows(table, table.matrix[start:]):
            if len(rows := np.setdiff1d(rows + start, patch.ids) if patch else rows + start):
                return int(rows[0])
        return None


def _bad_rows(table: LocalTable, matrix: Matrix) -> Iterator[np.ndarray]:
    """The rows that are not finite, a few at a time."""
    if not matrix.size:
        return
    width = matrix.shape[1]
    for start in range(0, len(matrix), step := max(_SCAN_BYTES // width, 1)):
        part = matrix[start : start + step].reshape(-1)
        if flags := list(nonfinite_rows(part.data, table.dtype, width).values()):
            yield start + np.flatnonzero(np.any(flags, 0))


def _is_bad_in(catalog: Catalog, shards: list[Shard], bad: BadRow, or_near: bool = False) -> bool:
    """True if a row is bad in these shards too or, with `or_near`, any row of its range is."""
    box = box_of(shards)
    if shards[0].dtype != bad.table.dtype or bad.row >= box.rows or not box.width:
        return False
    box = box.range(bad.row // box.range_rows) if or_near else Box(bad.row, 1, 0, box.width)
    sink = ArraySink(np.zeros((box.rows, box.width), np.uint8), box)
    reader.read(catalog.store, reader.requests_for(shards, sink))
    return next(_bad_rows(bad.table, sink.matrix), None) is not None


def _began_so(catalog: Catalog, bad: BadRow) -> bool:
    """True if a tensor was not finite in the run's first checkpoint, as a mask is."""
    name = bad.table.name
    if catalog.nonfinite_at_start()(name):
        return True
    # The catalog knows nothing of imported checkpoints, of float8, or of format 1's infinities.
    oldest = catalog.lineage()[0].point
    tables = Tables(catalog.manifest(oldest))
    unnoticed = oldest.seq == 1 or catalog.finite(oldest)
    return unnoticed and name in tables and _is_bad_in(catalog, tables.shards(name), bad, True)
