"""`make soak`: every drill at length. The long outages run beside the rest, mostly asleep.

`SOAK_MINUTES` sets its length, and `SOAK_SEED` its faults. However short it is, it tries every
store operation and runs each random drill once.
"""

import itertools
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults import fuzz
from tests.faults import proxy as faults
from tests.faults.copies import copy_drill
from tests.faults.crashes import crash_drill
from tests.faults.damage import damage_drill
from tests.faults.endings import ENDINGS, endings_drill
from tests.faults.operations import WORK, commit_drill, operation_drill
from tests.faults.processes import Process
from tests.faults.weather import outage_drill, weather_drill
from tests.faults.workload import LARGE

SEED = int(os.environ.get("SOAK_SEED", "1"))
SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "30"))
KINDS = {
    "The end of two ranks": r"end of two ranks by (.+)",
    "SIGKILL of the sidecar at a request of a commit": r"SIGKILL of sidecar (before|after) .+",
    "SIGKILL at a random moment": r"SIGKILL of (.+)",
    "Failure before or after a store operation": r"failure .+ of a (.+)",
    "Harm to the node's copy": r"copy (.+)",
    "Damage": r"(flipped bit|cut object|missing object)",
    "Crafted record": r"crafted record, (.+)",
    "Outage": r"store (.+)",
    "A request that fails": r"(.+)",
}
"""The rows of the summary. Each takes the faults that match, and lists them by the group."""

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600 + 2 * SECONDS)]


def exhaustive_drills(folder, s3, proxy, sample):
    yield commit_drill(f"{s3}/commit", proxy)
    for work in WORK:
        yield operation_drill(sample, folder, work)


def random_drills(folder, s3, proxy, samples, seeds, on_s3):
    """One round. The rounds take turns at which of the drills use the S3 server."""
    first, second = (s3, folder) if on_s3 else (folder, s3)
    yield endings_drill(f"{first}/endings-pod", next(seeds), len(ENDINGS), in_pod=True)
    yield endings_drill(f"{second}/endings", next(seeds), len(ENDINGS) - 1, in_pod=False)
    yield crash_drill(f"{second}/pod", next(seeds), kills=15, in_pod=True)
    yield crash_drill(f"{first}/child", next(seeds), kills=5, in_pod=False)
    yield crash_drill(f"{folder}/large", next(seeds), kills=3, in_pod=True, rows=LARGE)
    yield copy_drill(f"{first}/copy", f"{folder}/cache", next(seeds), lives=24)
    yield damage_drill(samples[0], f"{first}/damage", next(seeds), harms_each=1)
    yield weather_drill(f"{s3}/weather", proxy, next(seeds), count=60)
    crafted = Process(fuzz.fuzz_records, *samples, f"{folder}/fuzz", next(seeds), 150).result()
    yield Counter({f"crafted record, {outcome}": count for outcome, count in crafted.items()})
    if on_s3:
        yield operation_drill(samples[0], s3, "merge", stride=11)


def summary(counts, seconds):
    """The result, as it stands at the end of docs/guarantees.md."""
    left, rows = Counter(counts), []
    for title, pattern in KINDS.items():
        details = Counter()
        for kind in sorted(left):
            if match := re.fullmatch(pattern, kind):
                details[match[1]] += left.pop(kind)
        listed = ", ".join(f"{detail} {count}" for detail, count in details.items())
        rows.append(f"| {title}: {listed} | {details.total():,} |")
    return "\n".join(
        [
            f"\nWith seed {SEED}, in {seconds / 60:.0f} minutes on {os.cpu_count()} cores,"
            f" {counts.total():,} faults lost no acknowledged checkpoint\nand gave no wrong"
            " restore:",
            "\n| Fault | Count |\n|---|---|",
            *rows,
        ]
    )


def test_no_fault_loses_an_acknowledged_checkpoint_or_restores_anything_wrong(
    tmp_path, s3_uri, minio_settings, proxy, sample, unfinished, capsys
):
    started, rng, counts = time.monotonic(), random.Random(SEED), Counter()
    seeds = iter(lambda: rng.randrange(1 << 32), None)

    def drills():
        yield from exhaustive_drills(tmp_path, s3_uri, proxy, sample)
        for number in itertools.count():
            places = f"{tmp_path}/{number}", f"{s3_uri}/round-{number}"
            for found in random_drills(*places, proxy, (sample, unfinished), seeds, number % 2):
                yield found
                if number and time.monotonic() - started > SECONDS:
                    return
            if time.monotonic() - started > SECONDS:
                return

    with ThreadPoolExecutor(2) as pool:
        outages = [
            pool.submit(outage_drill, f"{s3_uri}/{fault.__name__}", minio_settings, seconds, fault)
            for seconds, fault in ((min(600, int(SECONDS / 3)), faults.down), (120, faults.silent))
        ]
        for found in drills():
            counts += found
            with capsys.disabled():
                print(f"{counts.total():6} faults after {time.monotonic() - started:.0f} s")
        for outage in outages:
            counts += outage.result()
    with capsys.disabled():
        print(summary(counts, time.monotonic() - started))
    assert all(counts[f"end of two ranks by {ending}"] for ending in ENDINGS)
