"""The moments within one checkpoint that a real sidecar cannot be killed at on purpose."""

from unittest.mock import Mock

import numpy as np
import pytest

import deltadeck
from deltadeck.staging.protocol import ChunkNote, PartNote
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import timeline
from deltadeck.store.format import extents, keys, nodes, records
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Commit, RankState, Shard
from deltadeck_sidecar import nans


class Lane:
    """Uploads single rows of a table of four numbers, as an uploader does."""

    def __init__(self, uri):
        self.store = open_store(uri)
        self.store.prepare()
        self.claim = timeline.claim(self.store, None, 1)
        self.point, self.chunks = self.claim.first, []
        self.restart()
        self._upload(np.zeros(4, np.float32), None)
        self.commit()

    def restart(self):
        self.requests = Mock(wraps=self.store, uri=self.store.uri, readers=1)
        self.watch = nans.ValueWatch(self.requests)

    def ship(self, row, value):
        self._upload(np.float32([value]), np.uint32([row]))

    def commit(self):
        point = self.point
        shard = Shard("t", "float32", (4,), Box(0, 4, 0, 4), 0, self.chunks, point.seq > 1)
        commit = Commit(point.seq, 0, False, 0, RankState(nodes.encode({}), [shard]))
        record = records.encode(keys.commit(point, 0), commit)
        self.watch.commit(point, 0, record)
        timeline.commit(self.store, point, 0, record, self.claim.stamp)
        self.point, self.chunks = Point(point.timeline, point.seq + 1), []
        return deltadeck.Run(self.store.uri).checkpoint().finite

    def _upload(self, values, ids):
        key, count, sparse = (
            keys.part(self.point, 0, len(self.chunks)),
            len(values),
            ids is not None,
        )
        payload = memoryview(bytearray(extents.chunk_size(count, 4, sparse)))
        payload[: 4 * count] = values.tobytes()
        if sparse:
            payload[extents.ids_offset(count, 4) :][: 4 * count] = ids.tobytes()
        extents.seal(key, payload, 0, count, 4, sparse)
        self.store.put(key, payload)
        note = PartNote(key, [ChunkNote("t", "float32", 0, count, 4, sparse)])
        self.watch.add_part(key, nans.scan(note, payload))
        self.chunks.append(Chunk(key, 0, 0, 4, count, sparse))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("second_row", "finite"), [(1, True), (2, False)])
def test_a_bad_row_counts_unless_the_same_checkpoint_overwrites_it(
    folder_uri, restart, value, second_row, finite
):
    lane = Lane(folder_uri)
    lane.ship(1, value)
    if restart:
        lane.restart()
    lane.ship(second_row, 5)
    assert lane.commit() == finite
    lane.ship(1, 5)
    assert lane.commit()


def test_a_run_that_stays_finite_or_stays_bad_costs_no_request(folder_uri):
    lane = Lane(folder_uri)
    lane.requests.reset_mock()
    lane.ship(0, 1)
    assert lane.commit() and not lane.requests.mock_calls
    lane.ship(0, np.nan)
    lane.commit()
    lane.requests.reset_mock()
    assert not lane.commit() and not lane.requests.mock_calls
