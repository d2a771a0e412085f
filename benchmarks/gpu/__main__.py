"""Runs every stage on this machine's GPU, the most telling first, in under ten minutes."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import psutil
import torch

STAGES = {"tests": 170, "dlrm": 90, "memory": 50, "stall": 160, "uvm": 40, "serving": 70}
"""Each is a module with a function `run(device, folder)`, and may take this many seconds."""


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", choices=STAGES, help="run one stage, with no time limit")
    parser.add_argument("--folder", help="where the stores go; they need 20 GiB")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"error: this needs a GPU, and torch {torch.__version__} finds none")
    if args.only:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            import_module(f"benchmarks.gpu.{args.only}").run(torch.device("cuda", 0), Path(folder))
        return
    print(f"{torch.cuda.get_device_properties(0).name}, torch {torch.__version__}", flush=True)
    failed = [name for name, seconds in STAGES.items() if not passes(name, seconds, args.folder)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


def passes(name, seconds, parent):
    """Run a stage in a process of its own, so that a fault or a hang ends only that stage."""
    print(f"\n== {name}", flush=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as folder:
        command = [sys.executable, "-u", "-m", "benchmarks.gpu", "--only", name, "--folder", folder]
        stage = subprocess.Popen(command)
        try:
            outcome = "FAILED" if stage.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED: out of time"
            for process in (stage, *psutil.Process(stage.pid).children(recursive=True)):
                os.kill(process.pid, signal.SIGKILL)
            stage.wait()
    print(f"== {name} {outcome} ({time.monotonic() - started:.0f} s)", flush=True)
    return outcome == "passed"


if __name__ == "__main__":
    main()
