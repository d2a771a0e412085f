"""Times rivals in turn, so that a slow spell of the machine strikes them alike."""

import os
import platform
import statistics
import time

MACHINE = f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"


def compare(title, rivals, rounds, after=lambda: None):
    """Print each rival's median seconds, on the clock and on this process's CPUs."""
    times = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            start, start_cpu = time.perf_counter(), time.process_time()
            work()
            times[name].append((time.perf_counter() - start, time.process_time() - start_cpu))
            after()
    print(f"\n| {title} | Seconds | CPU seconds |\n|---|---|---|")
    for name, samples in times.items():
        wall, cpu = map(statistics.median, zip(*samples, strict=True))
        print(f"| {name} | {wall:.2f} | {cpu:.2f} |", flush=True)
