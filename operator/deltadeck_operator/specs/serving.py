"""The Deployment and Service of `spec.serving`, which run `deltadeck serve` on the store."""

import hashlib
import json

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Create, Delete, Kind, Replace
from deltadeck_operator.api.fields import size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import dig
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.spec import Serving
from deltadeck_operator.api.status import Status
from deltadeck_operator.specs.containers import Image, literal, store_pod

_PORT = 8000
_DISK = "/var/cache/deltadeck"
_PROGRAM_BYTES = 768 * 2**20


def _probe(path: str, **timing: int) -> Manifest:
    return {"httpGet": {"path": f"/v2/health/{path}", "port": _PORT}, "timeoutSeconds": 5, **timing}


def _deployment(resource: Resource, serving: Serving, status: Status, image: Image) -> Manifest:
    command = ["deltadeck", "serve", "--host=0.0.0.0", f"--port={_PORT}", f"--disk={_DISK}/rows"]
    command += [f"--host-cache={serving.host_cache}"]
    command += [f"--table={literal(pattern)}" for pattern in serving.tables]
    memory = size(serving.host_cache) + _PROGRAM_BYTES
    spec = store_pod("server", resource, status.merge.pod, image, command, serving.cpu, memory)
    (container,) = spec["containers"]
    token = {"secretKeyRef": {"name": serving.token_secret, "key": "token"}}
    container["env"] += [
        {"name": "DELTADECK_SERVE_TOKEN", "valueFrom": token},
        {"name": "NUMBA_CACHE_DIR", "value": f"{_DISK}/numba"},
    ]
    mounts = [mount | {"readOnly": True} for mount in container["volumeMounts"]]
    container |= {
        "volumeMounts": [*mounts, {"name": "cache", "mountPath": _DISK}],
        "ports": [{"name": "http", "containerPort": _PORT}],
        "startupProbe": _probe("live", periodSeconds=1, failureThreshold=300),
        "readinessProbe": _probe("ready", periodSeconds=2),
        "livenessProbe": _probe("live", failureThreshold=6),
        # Answers until the Service has stopped sending requests here.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
    }
    spec["volumes"].append({"name": "cache", "emptyDir": {}})
    labels = {names.SERVING: resource.name}
    return {
        "replicas": serving.replicas,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
    }


def plan_serving(observed: Observed, status: Status, image: Image) -> list[Action]:
    resource, serving = observed.resource, observed.resource.spec.serving
    if serving is None:
        return [
            Delete(kind, found["metadata"]["name"], found["metadata"]["uid"])
            for kind, found in observed.serving.items()
        ]
    ports = [{"name": "http", "port": _PORT}]
    wanted: dict[Kind, Manifest] = {
        "deployments": _deployment(resource, serving, status, image),
        "services": {"selector": {names.SERVING: resource.name}, "ports": ports},
    }
    actions: list[Action] = []
    for kind, spec in wanted.items():
        # The API server fills in defaults, so the spec that comes back cannot be compared.
        digest = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:16]
        name, marks = f"{resource.name}-embeddings", {names.SPEC_DIGEST: digest}
        body = {"metadata": resource.child(name, names.SERVING, marks), "spec": spec}
        found = observed.serving.get(kind)
        if found is None:
            actions.append(Create(kind, body))
        elif dig(found, "metadata", "annotations", names.SPEC_DIGEST) != digest:
            body["metadata"] |= {key: found["metadata"][key] for key in ("uid", "resourceVersion")}
            actions.append(Replace(kind, name, body))
    return actions
