"""`spec.serving`: an embedding server that follows a training pod."""

import json

import pytest

from e2e import manifests
from e2e.cluster.certificates import issue
from e2e.cluster.commands import CommandError, wait_for
from e2e.manifests import checkpoint, manifest
from e2e.runs import finish
from e2e.space import container_status

_CLIENT = """
import json, sys, urllib.request
url, token = sys.argv[1:]
ids = {"name": "table", "datatype": "INT64", "shape": [4000], "data": list(range(4000))}
body, headers = json.dumps({"inputs": [ids]}).encode(), {"Authorization": f"Bearer {token}"}
request = urllib.request.Request(url, body, headers)
print(urllib.request.urlopen(request, timeout=10).read().decode())
"""
# Keeps asking over TLS, and prints each change of the step. A failed request ends it.
_WATCHER = """
import json, os, ssl, sys, time, urllib.request
url, token = sys.argv[1:]
ids = {"name": "table", "datatype": "INT64", "shape": [2], "data": [0, 1]}
body, headers = json.dumps({"inputs": [ids]}).encode(), {"Authorization": f"Bearer {token}"}
context, last = ssl.create_default_context(cadata=os.environ["CA"]), None
while True:
    request = urllib.request.Request(url, body, headers)
    reply = urllib.request.urlopen(request, timeout=30, context=context)
    step = json.load(reply)["parameters"]["step"]
    if step != last:
        print(f"served step {step}.")
    last = step
    time.sleep(0.02)
"""
_LOAD = "import deltadeck, sys; print(deltadeck.load(sys.argv[1])['table'].flatten().tolist())"


def test_servers_follow_training_and_then_a_tag_that_is_promoted_and_rolled_back(
    space, minio, storage, tmp_path
):
    secret = manifest("v1", "Secret", "serve", stringData={"token": "let-me-in"})
    space.apply(secret, checkpoint(storage), manifests.job(manifests.pod_spec()))
    pods = space.wait_trainers()
    space.change(serving={"tokenSecret": "serve"})
    space.wait_condition("Serving", "Available")
    url = f"http://run-embeddings.{space.name}:8000/v2/models/embeddings/infer"

    def lookup(after=0, token="let-me-in"):
        reply = json.loads(minio.run("python", "-c", _CLIENT, url, token))
        return reply["outputs"][0]["data"] if reply["parameters"]["step"] > after else None

    early = wait_for("an answer", lookup)
    old = wait_for("the status to show what is served", lambda: space.status().get("servedStep"))
    minio.run("deltadeck", "tag", storage["uri"], "prod", old)
    with pytest.raises(CommandError, match="HTTP Error 401"):
        lookup(token="wrong")
    steps = int(finish(space, pods)[0][1])
    late = wait_for("the last step to be served", lambda: lookup(after=steps - 1))
    assert late != early
    assert late == pytest.approx(json.loads(minio.run("python", "-c", _LOAD, storage["uri"])))
    (server,) = space.get("pods", "-l=deltadeck.io/serving")["items"]
    assert container_status(server, "server")["restartCount"] == 0

    host = f"run-embeddings.{space.name}"
    issue(tmp_path, "ca", "/CN=private-ca")
    issue(tmp_path, "server", "/CN=server", f"DNS:{host}")
    files = [f"--cert={tmp_path}/server.crt", f"--key={tmp_path}/server.key"]
    space.kubectl("create", "secret", "tls", "tls", *files)
    space.change(serving={"step": "prod", "tlsSecret": "tls", "workers": 2})
    wait_for("the tag to be served", lambda: space.status().get("servedStep") == old)
    servers = "-l=deltadeck.io/serving"
    wait_for("the first server to go", lambda: len(space.get("pods", servers)["items"]) == 1)
    command = "python", "-c", _WATCHER, url.replace("http:", "https:"), "let-me-in"
    spec = manifests.pod_spec(*command, CA=(tmp_path / "ca.crt").read_text())
    client = space.apply(manifests.pod(spec, "client", {}))
    space.wait_log(client, f"served step {old}[.]")
    minio.run("deltadeck", "tag", storage["uri"], "prod", steps)
    space.wait_log(client, f"served step {steps}[.]")
    minio.run("deltadeck", "tag", storage["uri"], "prod", old)
    space.wait_log(client, f"served step {steps}[.]\nserved step {old}[.]")
    assert space.get("pod", "client")["status"]["phase"] == "Running", space.log(client)
    space.wait_condition("ServingCurrent", "Current")

    space.change(serving=None)
    wait_for("the server to go", lambda: not space.get("deployments,services")["items"])
