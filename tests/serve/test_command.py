"""`deltadeck serve`, as a real process with real clients."""

import http.client
import json
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import deltadeck
from tests.minio import free_port
from tests.programs import cli, eventually
from tests.test_docs import snippets

USERS, ITEMS = "model.users", "model.items"
INFER = "/v2/models/embeddings/infer"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import deltadeck.cli.main as m; m.main()"

pytestmark = pytest.mark.xdist_group("serve-command")


def bearer():
    """New each time, because tritonclient adds its own headers to it."""
    return {"Authorization": "Bearer s3cret"}


class Served:
    def __init__(self, port, process):
        self.port, self.process = port, process

    def ask(self, path, body=None, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(
                "GET" if body is None else "POST",
                path,
                body,
                bearer() if headers is None else headers,
            )
            reply = connection.getresponse()
            text = reply.read().decode()
        return reply.status, json.loads(text) if text.startswith("{") else text

    def answers(self, probe):
        assert self.process.poll() is None
        with suppress(ConnectionError):
            return self.ask(f"/v2/health/{probe}", headers={})[0] == 200

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return {
            (sample.name.removeprefix("deltadeck_serve_"), *sample.labels.values()): sample.value
            for family in families
            for sample in family.samples
        }


@contextmanager
def serving(uri, *options, wait=True):
    port = free_port()
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", uri, "--port", str(port), *options]
    with subprocess.Popen(command) as process:
        try:
            served = Served(port, process)
            eventually(lambda: not wait or served.answers("live"), 200)
            yield served
        finally:
            process.kill()


@pytest.fixture(scope="module")
def served(finished, tmp_path_factory):
    token = tmp_path_factory.mktemp("token") / "token"
    token.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    limits = "--max-request", "64Ki", "--max-reply", "1Mi", "--host-cache", "40Ki"
    with serving(finished.uri, "--token-file", token, *limits) as served:
        eventually(lambda: served.answers("ready"))
        yield served


@pytest.fixture
def client(served):
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        yield client


def ids_input(name, ids, binary=True, datatype="INT64"):
    ids = np.array(ids, datatype.lower())
    return triton.InferInput(name, ids.shape, datatype).set_data_from_numpy(ids, binary)


def request(name=USERS, data=(1,), **fields):
    return {
        "inputs": [{"name": name, "datatype": "INT64", "shape": [len(data)], "data": data} | fields]
    }


def test_tritonclient_reads_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("embeddings", headers=bearer())
    assert not client.is_model_ready("other", headers=bearer())
    assert client.get_server_metadata(headers=bearer())["extensions"] == ["binary_tensor_data"]
    model = client.get_model_metadata("embeddings", headers=bearer())
    assert model["versions"] == ["2"]
    assert {"name": ITEMS, "datatype": "BF16", "shape": [-1, 5]} in model["outputs"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tritonclient_gets_exact_rows_of_several_tables(finished, client, compression):
    users, items = [[5, 3999], [5, 0]], [2999, 1]
    inputs = [ids_input(USERS, users), ids_input(ITEMS, items, datatype="INT32")]
    options = {"request_id": "7", "request_compression_algorithm": compression}
    result = client.infer("embeddings", inputs, headers=bearer(), **options)
    assert (result.get_response()["parameters"], result.get_response()["id"]) == ({"step": 2}, "7")
    assert np.array_equal(result.as_numpy(USERS), finished.history[2][USERS].numpy()[users])
    expected = finished.history[2][ITEMS][items].float().numpy()
    assert np.array_equal(result.as_numpy(ITEMS).astype(np.float32), expected)


def test_json_rows_and_dense_weights_come_in_one_reply(finished, client):
    outputs = [triton.InferRequestedOutput(USERS, binary_data=False)]
    outputs += map(triton.InferRequestedOutput, ("model.bias", "model.scale", f"{USERS}:defaulted"))
    inputs = [ids_input(USERS, [8, 9], binary=False)]
    result = client.infer("embeddings", inputs, "2", outputs, headers=bearer())
    tensors = finished.history[2]
    assert np.array_equal(result.as_numpy(USERS), tensors[USERS][8:10])
    assert result.as_numpy("model.bias").tobytes() == tensors["model.bias"].numpy().tobytes()
    assert result.as_numpy("model.scale") == 2.5
    assert result.as_numpy(f"{USERS}:defaulted").tolist() == [False, False]
    with pytest.raises(InferenceServerException, match="step 2 is being served, not 1"):
        client.infer("embeddings", inputs, "1", headers=bearer())


def test_the_manuals_examples_run(finished, served, tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.users = torch.nn.Parameter(torch.zeros(4000, 8))

        def forward(self, ids):
            return self.users[ids]

    code = "\n".join(code for code in snippets("docs/serving.md", "python") if "DLRM(" not in code)
    for theirs, ours in {
        "s3://bucket/run": finished.uri,
        "/var/cache/run": str(tmp_path),
        "127.0.0.1:8000": f"127.0.0.1:{served.port}",
        "model.emb.weight": USERS,
    }.items():
        assert theirs in code
        code = code.replace(theirs, ours)
    names = {"deltadeck": deltadeck, "model": Model(), "batch": [3, 7], "token": "s3cret"}
    exec(code, names)
    expected = finished.history[2][USERS][[3, 7]].tolist()
    assert (names["scores"].tolist(), names["rows"].tolist()) == (expected, expected)
    assert names["step"] == 2


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "Basic s3cret", "Bearer sé"])
def test_all_but_the_health_checks_need_the_token(served, header):
    headers = {"Authorization": header} if header else {}
    for path, body in [(INFER, request()), ("/metrics", None), ("/v2/models/embeddings", None)]:
        assert served.ask(path, body, headers)[0] == 401


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (request("model.user"), 400, "nearest are model.users"),
        (request(data=[4000]), 400, "no row 4000"),
        (request(data=[1.5]), 400, "give integers"),
        (request(data=["1"]), 400, "give integers"),
        (request(datatype="FP32"), 400, "send INT64"),
        (request(shape=[2]), 400, "of shape [2]"),
        (request(data=[], shape=[0, 1 << 30, 1 << 30]), 400, "cannot be of shape"),
        (request(shape=[-1]), 400, "malformed"),
        (request(parameters={"binary_data_size": 8}), 400, "either data or"),
        ({"inputs": 2 * request()["inputs"]}, 400, "two inputs"),
        (request("model.cubes"), 400, "no type for"),
        (request("model.bias", [2]), 400, "ask for binary data"),
        ({"outputs": [{"name": "nothing:defaulted"}]}, 400, "no table"),
        ({}, 400, "empty"),
        ("{", 400, "malformed"),
        pytest.param("[" * 30_000, 400, "malformed", id="nested"),
        (request(data=[1] * 30_000), 413, "--max-request"),
        (request("model.wide", [1] * 500), 413, "--max-reply"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(served, body, status, message):
    got, reply = served.ask(INFER, body)
    assert got == status
    assert message in reply["error"]


def test_binary_data_must_fit_its_header(served):
    head = json.dumps(request(data=[1], parameters={"binary_data_size": 8})).replace(
        ', "data": [1]', ""
    )
    for length, size in [(len(head), 4), (len(head), 9), (9999, 8), (-1, 8), ("x", 8)]:
        headers = bearer() | {"Inference-Header-Content-Length": str(length)}
        assert served.ask(INFER, head.encode() + bytes(size), headers)[0] == 400


def test_the_size_limit_applies_after_decompression(client):
    with pytest.raises(InferenceServerException, match="--max-request"):
        inputs = [ids_input(USERS, [0] * 10_000)]
        client.infer("embeddings", inputs, headers=bearer(), request_compression_algorithm="gzip")


def test_a_client_sees_new_rows_from_a_server_that_started_first(start_trainer, folder_uri):
    Path(folder_uri).mkdir()
    with serving(folder_uri, "--poll", "20ms", "--default", "9") as served:
        listening = psutil.Process(served.process.pid).net_connections()
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        assert not served.answers("ready")
        assert served.ask(INFER, request())[0] == 503
        trainer = start_trainer(users=torch.randn(4000, 8))
        eventually(lambda: served.answers("ready"))
        row = int(trainer.change("users", 1))
        trainer.save()
        eventually(lambda: served.metrics().get(("changed_rows_total",)) == 1)

        reply = served.ask(INFER, request(data=[row, 4000]), {})[1]
        assert reply["parameters"] == {"step": 2}
        rows, marks = reply["outputs"]
        assert rows["data"] == trainer.tensors["users"][row].tolist() + [9] * 8
        assert (marks["name"], marks["data"]) == (f"{USERS}:defaulted", [False, True])
        metrics = served.metrics()
        assert (metrics["step",], metrics["hit_rate", USERS]) == (2, 0.5)
        assert 0 <= metrics["staleness_seconds",] <= metrics["checkpoint_age_seconds",]
        assert served.ask(INFER, request(), {"Host": "example.com"})[0] == 403
        served.process.terminate()
        assert served.process.wait() == 0


def test_it_does_not_leave_loopback_without_a_token(finished, monkeypatch):
    refused = cli("serve", finished.uri, "--host", "0.0.0.0", check=False)
    assert (refused.returncode, "needs a token" in refused.stderr) == (2, True)
    monkeypatch.setenv("DELTADECK_SERVE_TOKEN", " ")
    refused = cli("serve", finished.uri, check=False)
    assert (refused.returncode, "not empty" in refused.stderr) == (2, True)
