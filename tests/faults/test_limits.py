"""Limits that docs/guarantees.md states, shown to be real."""

import re
from pathlib import Path

import numpy as np

from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.hash import A_SEED
from deltadeck.store.format.geometry import Box

ROOT = Path(__file__).parents[2]


def test_a_row_built_from_the_hashs_own_constants_collides():
    def digest(*words):
        return CpuEngine(1).digest(np.array([words], np.uint64).view(np.uint8), Box(0, 1, 0, 16))

    assert digest(A_SEED, 1) == digest(A_SEED, 2)
    assert digest(A_SEED + 1, 1) != digest(A_SEED + 1, 2)


def test_every_test_that_the_guarantees_cite_exists():
    cited = re.findall(
        r"`((?:[a-z0-9]+_){3,}[a-z0-9]+)`", (ROOT / "docs/guarantees.md").read_text()
    )
    files = (path for folder in ("tests", "e2e") for path in (ROOT / folder).rglob("test_*.py"))
    defined = {name for path in files for name in re.findall(r"def test_(\w+)", path.read_text())}
    assert cited and not set(cited) - defined
