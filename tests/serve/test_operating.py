"""`deltadeck serve` in production: workers, TLS, slow clients, and what clients really send."""

import http.client
import json
import re
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import numpy as np
import psutil
import pytest
import torch
import tritonclient.http as triton
import trustme

from tests.programs import eventually
from tests.serve.test_command import INFER, USERS, ids_input, request, serving
from tests.serve.test_concurrency import evolve, oracle
from tests.serve.test_keys import raw_ids

pytestmark = pytest.mark.xdist_group("serve-command")


@pytest.fixture(scope="module")
def served(finished):
    with serving(finished.uri, "--reply-memory", "24Mi") as served:
        eventually(lambda: served.answers("ready"))
        yield served


def post(body, *headers):
    body = json.dumps(body).encode()
    lines = f"POST {INFER} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


def exchange(served, data):
    """The statuses that some bytes get, and all that came back."""
    with socket.create_connection(("127.0.0.1", served.port)) as sock:
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
        replies = sock.makefile("rb").read()
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", replies)], replies


def test_clients_that_stop_reading_hold_up_nobody_and_are_dropped_first(finished, served):
    large = request("model.wide", [1] * 4500) | {"parameters": {"binary_data_output": True}}
    with ExitStack() as stack:
        stalled = []
        for _ in range(4):
            sock = stack.enter_context(socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            sock.connect(("127.0.0.1", served.port))
            sock.sendall(post(large, "Connection: close"))
            assert sock.recv(4) == b"HTTP"
            assert served.ask(INFER, request())[0] == 200
            stalled.append(sock)
        assert served.metrics()["dropped_clients_total",] == 2
        expected = finished.history[2]["model.wide"][[1] * 4500].numpy().tobytes()
        whole = []
        for sock in stalled:
            whole.append(False)
            with suppress(ConnectionError):
                whole[-1] = sock.makefile("rb").read().endswith(expected)
        assert whole == [False, False, True, True]


def test_pipelined_requests_are_answered_in_order(served):
    bodies = [request("model.wide", [1] * n) | {"id": f"n{n}"} for n in (200, 1, 150, 2)]
    statuses, replies = exchange(served, b"".join(map(post, bodies)))
    assert statuses == [200] * 4
    assert re.findall(rb'"id":"n(\d+)"', replies) == [b"200", b"1", b"150", b"2"]


def test_it_speaks_the_http_that_clients_do(served):
    body = json.dumps(request()).encode()
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:9], body[9:], b""))
    chunked = b"POST %b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" % INFER.encode() + chunks
    for data, expected in [
        (chunked, [200]),
        (post(request(), "Expect: 100-continue"), [100, 200]),
        (2 * post(request(), "Connection: Upgrade", "Upgrade: h2c"), [200, 200]),
        (2 * b"GET /v2 HTTP/1.0\r\n\r\n", [200]),
        (b"HEAD /v2 HTTP/1.1\r\n\r\nGET /nothing HTTP/1.1\r\n\r\n", [200, 404]),
        (b"GET %b HTTP/1.1\r\n\r\n" % INFER.encode(), [405]),
        (post(request()) + b"nonsense\r\n\r\n", [200, 400]),
        (post(request(), "Content-Encoding: br"), [400]),
        (b"POST %b HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n" % INFER.encode(), [413]),
    ]:
        assert exchange(served, data)[0] == expected, data[:100]


def test_requests_that_repeat_their_json_each_get_their_own_answer(finished, served):
    tensors = finished.history[2]
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:

        def infer(ids, version=""):
            inputs = [ids_input(USERS, ids), ids_input("model.codes", ids[:1], datatype="INT32")]
            return client.infer("embeddings", inputs, version)

        for ids in ([1, 2], [1999, 3999], [7, 7]):
            reply = infer(ids)
            assert np.array_equal(reply.as_numpy(USERS), tensors[USERS][ids])
            assert np.array_equal(reply.as_numpy("model.codes"), tensors["model.codes"][ids[:1]])
        with pytest.raises(triton.InferenceServerException, match="no row 4000"):
            infer([1, 4000])
        with pytest.raises(triton.InferenceServerException, match="not 1"):
            infer([1, 2], "1")


def test_another_step_is_refused_wherever_a_request_names_it(served):
    for step, status in [(2, 200), ("2", 200), (1, 404), ("prod", 404), (0, 404)]:
        named = {"parameters": {"step": step}}
        for path, body in [
            (f"/v2/models/embeddings/versions/{step}/infer", request()),
            (f"{INFER}?step={step}", request()),
            (INFER, request() | named),
            (INFER, request(**named)),
            (INFER, request() | {"outputs": [{"name": USERS} | named]}),
            (INFER, request() | {"model_version": step}),
            (f"/v2/models/embeddings/versions/{step}/ready", None),
        ]:
            assert served.ask(path, body)[0] == status, (path, body)


def test_tritonclient_gets_pooled_rows(finished, served):
    users, weights = finished.history[2][USERS], np.array([2, 0, 1], np.float32)
    flat = [ids_input(USERS, [5, 6, 7]), ids_input(f"{USERS}:offsets", [0, 2, 3])]
    scales = triton.InferInput(f"{USERS}:weights", [3], "FP32").set_data_from_numpy(weights)
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:

        def infer(inputs, **parameters):
            return client.infer("embeddings", inputs, parameters=parameters).as_numpy(USERS)

        assert np.array_equal(infer(flat), [users[5] + users[6], users[7], np.zeros(8)])
        assert np.array_equal(infer([*flat, scales])[0], 2 * users[5])
        means = infer([ids_input(USERS, [[5, 6]])], pooling="mean")
        assert np.array_equal(means[0], (users[5] + users[6]) / 2)
    assert (
        "no bags" in served.ask(INFER, request() | {"parameters": {"pooling": "sum"}})[1]["error"]
    )
    assert "needs an input" in served.ask(INFER, request(f"{USERS}:offsets"))[1]["error"]


def test_workers_share_one_copy_and_follow_a_tag_with_no_failed_request(start_trainer, tmp_path):
    trainer = start_trainer(users=torch.randn(400, 64), ids=raw_ids(400), items=torch.randn(300, 5))
    evolve(trainer, 4)
    trainer.tag("prod", 1)
    (everyone, vectors), done, seen = oracle(trainer), threading.Event(), [0] * 6
    asked = [0] * len(seen)

    def look(number):
        with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
            while not done.is_set():
                who = torch.randint(len(everyone), (100,))
                reply = client.infer("embeddings", [ids_input(USERS, everyone[who].tolist())])
                seen[number] = reply.get_response()["parameters"]["step"]
                assert np.array_equal(reply.as_numpy(USERS), vectors[seen[number]][who])
                asked[number] += 1

    options = (
        "--workers=2",
        "--step=prod",
        f"--keys={USERS}=model.ids",
        "--default=0",
        "--poll=20ms",
    )
    with serving(trainer.uri, *options, "--host-cache", "60Ki", "--disk", tmp_path / "d") as served:
        eventually(lambda: all(served.answers("ready") for _ in range(20)))
        with ThreadPoolExecutor(len(seen)) as pool:
            readers = [pool.submit(look, number) for number in range(len(seen))]
            try:
                for step in (2, 5, 1, 4, 3):
                    trainer.tag("prod", step)
                    eventually(lambda s=step: set(seen) == {s} or any(r.done() for r in readers))
            finally:
                done.set()
            for reader in readers:
                reader.result()
        metrics = served.metrics()
        assert metrics["request_seconds_count",] == sum(asked)
        assert sum(v for key, v in metrics.items() if key[0] == "ids_total") == 100 * sum(asked)
        workers = psutil.Process(served.process.pid).children()
        mapped = [{m.path for m in w.memory_maps() if "deltadeck-" in m.path} for w in workers]
        assert len(workers) == 2 and mapped[0] & mapped[1]
        workers[0].kill()
        assert served.process.wait() == 1
        assert not workers[1].is_running()


def test_tls_follows_a_renewed_certificate_and_status_tells_of_a_nan(trainer, tmp_path):
    authorities, pem = [trustme.CA(), trustme.CA()], tmp_path / "tls.pem"

    def install(authority):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(f"{pem}.new")
        pem.with_name("tls.pem.new").replace(pem)

    def ask(authority, path, body=None):
        authority.configure_trust(context := ssl.create_default_context())
        connection = http.client.HTTPSConnection("127.0.0.1", served.port, context=context)
        with closing(connection), suppress(ssl.SSLCertVerificationError, ConnectionError):
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return connection.getresponse().read()

    install(authorities[0])
    trainer.tensors["users"][3] = float("nan")
    trainer.save()
    options = "--tls-cert", pem, "--workers", "2"
    with serving(trainer.uri, *options, wait=False) as served:
        status = b'{"step":1,"nonFinite":2,"failing":false}'
        eventually(lambda: ask(authorities[0], "/v2/health/status") == status)
        install(authorities[1])
        eventually(lambda: all(ask(authorities[1], "/v2") for _ in range(10)))
        assert b"deltadeck_serve_nonfinite 1.0" in ask(authorities[1], "/metrics")
        large = request(data=[3] * 100_000) | {"parameters": {"binary_data_output": True}}
        expected = trainer.history[1][USERS][[3] * 100_000].numpy().tobytes()
        assert ask(authorities[1], INFER, large).endswith(expected)
        served.process.terminate()
        assert served.process.wait() == 0
