import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from deltadeck import ConfigError, DeltaDeckError
from deltadeck.cli.demo import demo
from deltadeck.demo import story
from deltadeck.demo.ratings import generate_clicks
from deltadeck.demo.runs import Outcome


def test_the_demo_resumes_exactly_and_leaves_nothing_behind(ratings_file, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    # Any optimizer makes PyTorch create its cache folder, which is not the demo's to remove.
    result = subprocess.run(
        [Path(sys.executable).with_name("deltadeck"), "demo", ratings_file],
        env=os.environ | {"TMPDIR": str(scratch), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)},
        cwd=scratch,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stderr
    unbroken, resumed = re.findall(r"\b[0-9a-f]{64}\b", result.stdout)
    assert unbroken == resumed
    assert "resumed at step 240" in result.stdout
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"digest": "other"}, "differs from the unbroken one"), ({"start": 0}, "started over")],
)
def test_the_demo_fails_unless_the_run_resumed_and_is_equal(monkeypatch, change, cause):
    good = Outcome(start=240, first_error=1.0, digest="same")
    monkeypatch.setattr(story, "run_with_full_checkpoints", lambda *_: good)
    monkeypatch.setattr(story, "run_with_deltas", lambda *_: replace(good, **change))
    with pytest.raises(DeltaDeckError, match=cause):
        list(story.tell(generate_clicks(100, users=10, items=10), "clicks"))


def test_without_torch_the_demo_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"needs torch: install deltadeck\[train\]"):
        demo()
