"""Runs the sections named, or the usual ones, and rewrites their tables and plot in the docs."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.checkpointing import plots, report, suite
from benchmarks.checkpointing.runner import Runner
from tests import minio

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/benchmarks.md"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(suite.SECTIONS))
    parser.add_argument("--device", default=suite.DEFAULT_DEVICE, choices=["cpu", "cuda"])
    parser.add_argument("--redraw", action="store_true", help="use the last results again")
    args = parser.parse_args()
    for name in set(args.sections) - set(suite.SECTIONS):
        parser.error(f"there is no section {name}")
    # Under the project, and not in /tmp, which may be memory.
    (build := ROOT / "build/bench").mkdir(parents=True, exist_ok=True)
    saved = {name: build / f"{name}-{args.device}.json" for name in suite.SECTIONS}

    def publish(name: str, text: str) -> None:
        print(f"\n{text}\n", flush=True)
        if args.device == "cpu":  # The page's words are of a CPU.
            report.write_section(PAGE, name, text)

    with tempfile.TemporaryDirectory(dir=build) as folder, minio.running(Path(folder)) as s3:
        runner = Runner(Path(folder), s3)
        for name in args.sections or suite.USUAL:
            if not args.redraw:
                started = time.monotonic()
                results = suite.SECTIONS[name](runner, args.device)
                saved[name].write_text(json.dumps(results, indent=1))
                print(f"{name} took {time.monotonic() - started:.0f} s")
            results = json.loads(saved[name].read_text())
            publish(name, report.RENDERERS[name](results))
            if name == "folder" and args.device == "cpu":
                plots.systems(results[""], ROOT / "docs/images/benchmarks-folder.png")
    if all(saved[name].exists() for name in suite.USUAL):
        every = {name: json.loads(saved[name].read_text()) for name in suite.USUAL}
        publish("targets", report.targets(every))


if __name__ == "__main__":
    main()
