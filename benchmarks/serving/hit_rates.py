"""The cache against an exact LRU cache with as many rows, once both are full."""

import numba
import numpy as np

import deltadeck
from benchmarks.serving.workload import EXPONENTS, SHARES, TABLE, Zipf, cache_size

ROWS = 500_000
WARM_UP, MEASURED = 50_000_000, 10_000_000
CALL_SIZES = 26_000, 400_000


@numba.njit
def lru_hits(ids, rows, slots, start):
    """The hits from `start` on, and whether the cache was full by then. `rows` ends the list."""
    newer, older = np.full(rows + 1, -1, np.int32), np.full(rows + 1, -1, np.int32)
    newer[rows] = older[rows] = rows
    held, hits, full = 0, 0, False
    for number, row in enumerate(ids):
        leaving = row
        if newer[row] >= 0:
            hits += number >= start
        elif held < slots:
            held, leaving = held + 1, -1
            full = held == slots and number < start
        else:
            leaving = newer[rows]
        if leaving >= 0:
            newer[older[leaving]], older[newer[leaving]] = newer[leaving], older[leaving]
            newer[leaving] = -1
        newer[row], older[row] = rows, older[rows]
        newer[older[rows]] = row
        older[rows] = row
    return hits, full


def lines(run, device):
    table = run.table
    for exponent in EXPONENTS:
        ids = Zipf(ROWS, exponent).draw(WARM_UP + MEASURED)
        for share in SHARES:
            hits, full = lru_hits(ids.numpy(), ROWS, int(share * ROWS), WARM_UP)
            assert full
            line = {"Zipf": exponent, "cache": f"{share:.0%}", "LRU": f"{hits / MEASURED:.2%}"}
            for count in CALL_SIZES:
                sizes = dict.fromkeys(("host_cache", "gpu_cache"), cache_size(table, share, device))
                with deltadeck.EmbeddingServer(
                    run.uri, device=device, tables=TABLE, **sizes
                ) as server:
                    answered, totals = server.stats.answered[TABLE], []
                    for part in (ids[:WARM_UP], ids[WARM_UP:]):
                        for batch in part.split(count):
                            server.lookup(TABLE, batch)
                        totals.append(answered.host if device == "cpu" else answered.gpu)
                line[f"{count:,} ids a call"] = f"{(totals[1] - totals[0]) / MEASURED:.2%}"
            yield line
