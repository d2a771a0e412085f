"""Counts the requests of a real trainer, sidecar, merge and server, at a proxy before MinIO."""

import os
import time
from collections import Counter
from contextlib import closing, contextmanager

import torch

import deltadeck
from tests import minio
from tests.faults import proxy as faults
from tests.programs import cli

URI, KINDS = f"s3://{minio.BUCKET}/run", ("PUT", "LIST", "GET", "DELETE")
CHECKPOINTS, IDLE_SECONDS, SETTLING_SECONDS = 10, 30, 1.5


def main(folder):
    counts = Counter()

    def count(exchange):
        counts["LIST" if exchange.is_listing else exchange.command] += 1
        faults.healthy(exchange)

    @contextmanager
    def counting(what, times=1):
        counts.clear()
        yield
        print(f"| {what} |", *(f"{counts[kind] / times:.3g} |" for kind in KINDS), flush=True)

    def checkpoint():
        table[torch.randint(len(table), (len(table) // 50,))] += 1
        ckpt.step()
        ckpt.wait()

    table = torch.zeros(1 << 18, 64)
    with minio.running(folder) as settings, closing(faults.Proxy(settings)) as proxy:
        proxy.fault = count
        os.environ.update(proxy.environment)
        print("\n| |", *(f"{kind} |" for kind in KINDS), "\n|---|---|---|---|---|")
        with counting("A run's start, with its first checkpoint"):
            ckpt = deltadeck.Checkpointer({"table": table}, URI, every=1)
            ckpt.restore()
            checkpoint()
        with ckpt:
            time.sleep(SETTLING_SECONDS)
            with counting("A minute of a run between checkpoints", IDLE_SECONDS / 60):
                time.sleep(IDLE_SECONDS)
            with counting("A checkpoint", CHECKPOINTS):
                for _ in range(CHECKPOINTS):
                    checkpoint()
                    time.sleep(SETTLING_SECONDS)
        with counting(f"A merge of {CHECKPOINTS} checkpoints, which deletes them"):
            cli(
                "merge", URI, "--bound", 1.01, "--keep-last", 1, "--keep-for", "1s", "--grace", "0s"
            )
        with deltadeck.EmbeddingServer(URI):
            time.sleep(SETTLING_SECONDS)
            with counting("A minute of an idle server", IDLE_SECONDS / 60):
                time.sleep(IDLE_SECONDS)
