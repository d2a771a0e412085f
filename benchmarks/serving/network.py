"""`deltadeck serve` under wrk, beside Valkey's MGET under valkey-benchmark. All on loopback."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import valkey

from benchmarks.serving.workload import TABLE

SIZES, CONNECTIONS = (26, 2600), 32
ROUNDS, SECONDS = 3, 2
MGET_IDS = 2_600_000
"""How many keys a round of valkey-benchmark asks for."""
REQUESTS = 500
"""How many different requests wrk sends in turn."""
VALKEY = Path(__file__).parents[2] / ".tools/valkey/bin"
SCRIPT = """
local file, requests, turn = io.open(%s, "rb"), {}, 0
function init()
  for number = 1, %d do
    local headers = {["Inference-Header-Content-Length"] = %d}
    requests[number] = wrk.format("POST", nil, headers, file:read(%d))
  end
end
function request()
  turn = turn %% #requests + 1
  return requests[turn]
end
"""


@contextmanager
def _running(command, ready):
    """Starts a server on a free port, which it gives once `ready(port)` does not fail."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError, valkey.ConnectionError):
                    ready(port)
                    break
                time.sleep(0.1)
            assert process.poll() is None, f"{command[0]} did not start"
            yield port
        finally:
            process.terminate()


def _wrk(port, folder, rows, count):
    ids = {"name": TABLE, "datatype": "INT64", "shape": [count]}
    ids["parameters"] = {"binary_data_size": 8 * count}
    head = json.dumps({"inputs": [ids], "parameters": {"binary_data_output": True}}).encode()
    batches = np.random.default_rng(0).integers(rows, size=(REQUESTS, count))
    (bodies := folder / "bodies").write_bytes(b"".join(head + ids.tobytes() for ids in batches))
    sizes = REQUESTS, len(head), len(head) + 8 * count
    (script := folder / "script.lua").write_text(SCRIPT % (json.dumps(str(bodies)), *sizes))
    url = f"http://127.0.0.1:{port}/v2/models/embeddings/infer"
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{SECONDS}s", "-s", script, url]
    report = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def _mget(port, rows, count):
    requests = MGET_IDS // count
    options = [
        "-h",
        "127.0.0.1",
        "-p",
        port,
        "-c",
        CONNECTIONS,
        "-n",
        requests,
        "-r",
        rows,
        "--csv",
    ]
    command = [VALKEY / "valkey-benchmark", *options, "MGET", *["__rand_int__"] * count]
    report = subprocess.check_output(list(map(str, command)), text=True)
    return float(report.splitlines()[-1].split('","')[1])


def lines(run, folder):
    """Ids are uniform, as valkey-benchmark draws them, and both servers hold the whole table."""
    if not (shutil.which("wrk") and VALKEY.exists()):
        sys.exit("this part needs wrk, and the Valkey that `make` puts in .tools")
    ours = [sys.executable, "-m", "deltadeck", "serve", run.uri, "--table", TABLE]
    theirs = [VALKEY / "valkey-server", "--bind", "127.0.0.1", "--save", "", "--dir", folder]
    with (
        _running(ours, lambda port: urlopen(f"http://127.0.0.1:{port}/v2/health/ready")) as port,
        _running(theirs, lambda port: valkey.Valkey("127.0.0.1", port).ping()) as valkey_port,
    ):
        table, client = run.table.numpy(), valkey.Valkey("127.0.0.1", valkey_port)
        for start in range(0, len(table), 10_000):
            part = enumerate(table[start : start + 10_000], start)
            client.mset({f"{number:012}": row.tobytes() for number, row in part})
        for count in SIZES:
            rates = [
                (_wrk(port, folder, len(table), count), _mget(valkey_port, len(table), count))
                for _ in range(ROUNDS)
            ]
            served, mget = np.median(rates, 0)
            yield {"ids": count, "deltadeck serve": served, "MGET": mget, "ratio": served / mget}
        assert client.info("stats")["keyspace_misses"] == 0
