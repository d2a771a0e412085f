import logging
import re

import pytest

import deltadeck
from deltadeck.units import parse_size
from tests.exact import assert_same, deep_copy
from tests.faults.workload import advance, new_state

ROWS = 100_000


class Job:
    """Lives of one program, each of which says where its restore read from."""

    def __init__(self, uri, cache, caplog):
        self.uri, self.cache, self._caplog = uri, cache, caplog
        self.copies, self._salt = {}, 0

    def live(self, steps=0, step=None, state=None, change=advance, **options):
        """Resume, compare, and train. Returns the share of the restore that read the store."""
        state, self._salt = state or new_state(ROWS), self._salt + 1
        self._caplog.clear()
        with deltadeck.Checkpointer(
            state, self.uri, **{"every": 1, "cache": self.cache} | options
        ) as ckpt:
            if start := ckpt.restore(step):
                assert_same(state, self.copies[start])
            for number in range(start + 1, start + steps + 1):
                change(state, self._salt)
                self.copies[number] = deep_copy(state)
                ckpt.step()
                ckpt.wait()
        if found := re.search(r"; (.+) from the node's copy and (.+) from the", self._caplog.text):
            cached, stored = (parse_size(size, "") for size in found.groups())
            return stored / (cached + stored)
        return None

    def files(self):
        return sorted(self.cache.glob("*/objects/*"))

    def used(self):
        return sum(path.stat().st_blocks * 512 for path in self.cache.rglob("*") if path.is_file())


@pytest.fixture
def job(folder_uri, tmp_path, caplog):
    caplog.set_level(logging.INFO, "deltadeck")
    return Job(folder_uri, tmp_path / "cache", caplog)
