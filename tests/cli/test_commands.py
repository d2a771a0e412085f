import json
import math
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import torch

import deltadeck
from deltadeck.cli.main import app
from tests.exact import assert_same
from tests.programs import cli, listed


@pytest.fixture
def run(pod, folder_uri):
    """Steps 1 to 8, each of which changed a tenth of the table."""
    table = torch.rand(20_000, 16)
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        for _ in range(8):
            table[::10] += 1
            ckpt.step()
    return folder_uri, table


def test_ls_shows_each_step_with_its_time_and_bytes(run):
    rows = listed(run[0])
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert 2000 * 68 < rows[-1]["bytes"] < 2000 * 68 + 16_000  # The generators' state counts too.
    assert (datetime.now(UTC) - datetime.fromisoformat(rows[-1]["time"])).total_seconds() < 300
    share = f"{rows[-1]['bytes'] / (20_000 * 64):.1%}"
    assert cli("ls", run[0]).stdout.splitlines()[-1].split()[::4] == ["8", share]


def test_the_verbs_label_checkpoints_and_ls_shows_the_labels(pod, folder_uri, capsys):
    def say(*arguments):
        app([arguments[0], folder_uri, *arguments[1:]], standalone_mode=False)
        return capsys.readouterr().out

    table = torch.zeros(4)
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        for value in (1, 2, math.nan):
            table[0] = value
            ckpt.step()
    assert say("tag", "prod", "2") == "prod is step 2\n"
    assert say("tag", "gone") == "gone is step 3\n"
    say("untag", "gone")
    say("record", "prod", "auc=0.81", "[b]loss = nan")
    say("keep", "1")
    say("keep", "prod")
    assert say("release", "2") == "step 2 stays while it is tagged prod\n"

    labels = [" ".join(line.split()[5:]) for line in say("ls").splitlines()]
    assert labels == ["TAGS METRICS NOTES", "kept", "prod auc=0.81 [b]loss=nan", "not finite"]
    rows = json.loads(say("ls", "--json"))
    assert [(row["kept"], row["tags"], row["metrics"], row["finite"]) for row in rows] == [
        (True, [], {}, True),
        (False, ["prod"], {"auc": 0.81, "[b]loss": None}, True),
        (False, [], {}, False),
    ]
    assert say("inspect", "--step", "prod").splitlines()[-2].startswith("step 2,")


def test_follow_runs_a_command_for_each_checkpoint_and_repeats_one_that_failed(run):
    follow = ("follow", run[0], "evaluator", "--timeout", "0s")
    script = 'echo "$DELTADECK_STEP"; test "$DELTADECK_STEP" != 3'
    failed = cli(*follow, "--", "sh", "-c", script, check=False)
    assert (failed.returncode, failed.stdout.split()) == (1, ["1", "2", "3"])
    assert "ended with code 1 at step 3" in failed.stderr
    assert cli(*follow).stdout.split() == ["3", "4", "5", "6", "7", "8"]


def test_a_dry_run_explains_the_merge_that_the_real_one_then_makes(run, tmp_path):
    uri, table = run
    plan = cli("merge", "--dry-run", "--keep-last", 2, "--keep-for", "0s").stdout
    assert "1.74 model sizes" in plan and "table (rank 0)" in plan
    assert "drops steps 1, 2, 3, 4, 5, 6." in plan
    assert len(listed(uri)) == 8

    cli("merge", "--keep-last", 2, "--keep-for", "0s", "--report", tmp_path / "report")
    report = json.loads((tmp_path / "report").read_text())
    assert (report["published"], report["folds"], report["last_step"]) == (True, 1, 8)
    assert json.loads(cli("verify", uri, "--json").stdout) == {"verified": [7, 8]}
    assert_same(deltadeck.load(uri), {"table": table})


def test_none_of_the_store_commands_imports_torch(run):
    program = """
import sys
from deltadeck.cli.main import app
for verb in ("ls", "inspect", "merge", "verify"):
    app([verb], standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (("ls", "no/such/folder"), 1, "No such file or directory"),
        (("merge", ".", "--grace", "long"), 2, "--grace is 'long'"),
        (("merge", ".", "--memory", "1Mi"), 2, "a merge needs"),
        (("record", ".", "1", "auc:0.8"), 2, "'auc:0.8' is no metric"),
        (("tag", ".", "prod"), 1, "holds no checkpoint"),
        (("verify", "."), 1, "holds no checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_and_an_exit_code(arguments, code, cause):
    done = cli(*arguments, check=False)
    assert done.returncode == code
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1
