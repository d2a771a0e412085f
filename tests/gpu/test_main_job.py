"""Train, kill, merge, resume and compare, all through the GPU engine."""

import os
import signal
import subprocess
import sys

from tests.demo.conftest import ratings_file
from tests.programs import cli, steps

__all__ = ["ratings_file"]


def run(file, *arguments, status=0):
    """The digest of the state for each event and step."""
    command = [sys.executable, "-m", "tests.gpu.ratings_job", file, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert done.returncode == status
    return dict(line.rsplit(" ", 1) for line in done.stdout.splitlines())


def test_a_killed_run_resumes_exactly_after_a_merge(ratings_file, folder_uri):
    file = os.environ.get("RATINGS_FILE") or ratings_file
    killed = run(file, folder_uri, 20, 17, status=-signal.SIGKILL)
    assert steps(folder_uri) == [5, 10, 15]
    cli("merge", folder_uri, "--keep-last", 1)
    assert 10 not in steps(folder_uri)
    resumed = run(file, folder_uri, 20)
    assert resumed["restored 15"] == killed["trained 15"] != killed["trained 10"]
    cli("verify", folder_uri)
    if os.environ.get("TRITON_INTERPRET"):  # A real GPU may add gradients in any order.
        assert resumed["trained 20"] == run(file, "-", 20)["trained 20"]
