"""The retraining example, and the snippets of the pages on runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import deltadeck
from tests.demo.conftest import ratings_file  # noqa: F401
from tests.test_docs import ROOT, snippets


def example(program, *arguments):
    command = [sys.executable, ROOT / "examples/retraining" / program, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_retraining_with_kills_ends_with_the_bits_of_the_unbroken_sequence(request, tmp_path):
    real = os.environ.get("RATINGS_FILE")
    ratings = Path(real) if real else request.getfixturevalue("ratings_file")
    retrained = example("retrain.py", ratings, tmp_path / "stores")

    assert retrained.stdout == example("unbroken.py", ratings).stdout
    assert retrained.stderr.count("the trainer was killed") == 3
    periods = re.findall(r"([\d,]+) users.* step (\d+) of (\d+).* digest \w{16}", retrained.stdout)
    users, best, last = ([int(n.replace(",", "")) for n in c] for c in zip(*periods, strict=True))
    assert users[0] < users[1] < users[2]
    assert not real or best != last
    first, final = (deltadeck.load(tmp_path / f"stores/period-{n}", "prod") for n in (1, 3))
    assert final["model"].keys() - first["model"].keys() == {"popularity.weight"}


def test_the_page_on_runs_works_as_written(trainer, folder_uri):
    trainer.train(3)
    [snippet] = snippets("docs/runs.md", "python")
    names = {"uri": folder_uri, "evaluate": lambda table: -abs(table[0, 0] - 2)}
    exec(snippet.replace('"model"', '"table"'), names)
    assert deltadeck.Run(folder_uri).checkpoint("prod").step == 2

    [command] = snippets("docs/runs.md", "sh")
    alias = f"{sys.executable} -m deltadeck"
    command = command.replace("deltadeck ", f"{alias} ").replace(" run ", f" {folder_uri} ")
    trainer.train(1)
    assert "the newest is of step 4" in subprocess.check_output(command, shell=True, text=True)
