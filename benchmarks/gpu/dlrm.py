"""The DLRM example, killed and resumed."""

import subprocess
import sys
import time
from pathlib import Path

from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import with_catalog

PROGRAM = Path(__file__).parents[2] / "examples" / "dlrm" / "train.py"


def run(device, folder, every=20):
    uri = str(folder)

    def command(steps):
        options = "--device", device.type, "--uri", uri, "--every", every, "--steps", steps
        return [sys.executable, PROGRAM, *map(str, options)]

    def listed():
        return with_catalog(open_store(uri), lambda catalog: [c.step for c in catalog.lineage()])

    def output(steps):
        lines = subprocess.run(command(steps), stdout=subprocess.PIPE, text=True, check=True).stdout
        print(lines, end="")
        return lines.splitlines()

    with subprocess.Popen(command(10**9)) as trainer:
        try:
            while len(listed()) < 3:
                assert trainer.poll() is None, "the trainer ended by itself"
                time.sleep(0.1)
        finally:
            trainer.kill()
    print(f"killed with step {(stored := listed()[-1])} stored")

    last = stored + 5 * every
    resumed = output(last)
    (start,) = (int(line.split()[-1]) for line in resumed if line.startswith("starting at step"))
    assert stored <= start < last
    # A GPU may add gradients in any order, so the measure is not a second run from step 0: a
    # process that only restores the last step must print the digest that the trainer printed.
    assert output(last)[-1] == resumed[-1] and "digest" in resumed[-1]
