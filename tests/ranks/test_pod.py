"""Several ranks beside one sidecar, as in a pod, and the DLRM example."""

import os
import re
import runpy
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys
from tests.programs import eventually, steps

pytestmark = pytest.mark.xdist_group("ranks")

EXAMPLE = Path(__file__).parents[2] / "examples" / "dlrm"


def one_lane_stuck(uri):
    table = torch.randn(1000, 8) + dist.get_rank()
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        ckpt.step()
        ckpt.wait()
        dist.barrier()
        head = Catalog(open_store(uri)).head
        obstacle = Path(uri, keys.part(head._replace(seq=head.seq + 1), 1, 1))
        obstacle.mkdir(parents=True, exist_ok=True)
        for _ in range(3):
            table += 1
            ckpt.step()
        if dist.get_rank() == 0:
            ckpt.wait()
            assert steps(uri) == [1]
            obstacle.rmdir()


def test_a_lane_that_cannot_upload_does_not_hold_up_the_other(on_ranks, pod, folder_uri):
    on_ranks(2, one_lane_stuck, folder_uri)
    assert steps(folder_uri) == [1, 2, 3, 4]


def example(**options):
    """The example's output, in a rank that is running already."""
    sys.path.insert(0, str(EXAMPLE))
    defaults = {"criteo_file": None, "uri": None, "every": None, "cache": None, "step_delay": 0}
    with redirect_stdout(StringIO()) as output:
        train = runpy.run_path(str(EXAMPLE / "train.py"))["train"]
        train(
            Namespace(**{**defaults, "no_checkpoints": "uri" not in options, **options}),
            torch.device("cpu"),
        )
    return output.getvalue().splitlines()


def examples(*runs):
    return [example(**options) for options in runs]


def test_a_worker_that_torchrun_restarts_reattaches_and_ends_the_same(on_ranks, pod, folder_uri):
    [[*_, expected]] = on_ranks(2, examples, {"steps": 40})[0]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"),
        *("--standalone", "--local-addr=127.0.0.1", EXAMPLE / "train.py"),
        *("--steps=40", "--every=4", "--step-delay=0.05"),
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as agent:
        try:
            eventually(lambda: Path(folder_uri, "catalog").exists() and steps(folder_uri), 200)
            psutil.Process(agent.pid).children()[-1].kill()
            output = agent.communicate()[0]
        finally:
            agent.terminate()
    assert agent.returncode == 0
    assert [step != "0" for step in re.findall(r"starting at step (\d+)", output)] == [0, 0, 1, 1]
    assert output.splitlines()[-2:] == [expected] * 2


def criteo_lines(count):
    for number in range(count):
        counts = ["" if (number + c) % 5 == 0 else str(number * c - 2) for c in range(13)]
        ids = ["" if (number + c) % 7 == 0 else f"{number * 7919 + c:08x}" for c in range(26)]
        yield "\t".join([str(number % 2), *counts, *ids])


def test_the_example_resumes_within_a_criteo_file(on_ranks, folder_uri, tmp_path):
    clean, saved = tmp_path / "clean.tsv", tmp_path / "saved.tsv"
    clean.write_text("\n".join(criteo_lines(500)))
    saved.write_text("\r\n".join(["Label\tI1", *criteo_lines(500), "", ""]), "utf-8-sig")
    runs = [{"steps": count, "criteo_file": saved, "uri": folder_uri} for count in (1, 5)]
    [[unbroken, _, resumed]] = on_ranks(1, examples, {"steps": 5, "criteo_file": clean}, *runs)
    assert resumed == ["starting at step 1", unbroken[-1]]


def reads(*paths):
    clicks = runpy.run_path(str(EXAMPLE / "clicks.py"))
    errors = []
    for path in paths:
        with pytest.raises(clicks["BadClicks"]) as refusal:
            next(clicks["CriteoClicks"](path, 0, 1))
        errors.append(str(refusal.value))
    return errors


def test_a_bad_criteo_file_is_refused_with_the_line_and_the_cause(tmp_path):
    good, other = criteo_lines(2)
    texts = {
        "holds no clicks": "\n",
        "line 2 has 20 column(s)": good + "\n" + "\t".join(other.split("\t")[:20]),
        "line 1, column 1: '7' is not 0 or 1": "7" + good[1:],
    }
    paths = [tmp_path / f"{number}.tsv" for number in range(len(texts))]
    for path, text in zip(paths, texts.values(), strict=True):
        path.write_text(text)
    for cause, error in zip(texts, reads(*paths), strict=True):
        assert cause in error
