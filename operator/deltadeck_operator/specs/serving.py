"""The Deployment and Service of `spec.serving`, which run `deltadeck serve` on the store."""

from kubernetes.utils import parse_quantity

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Create, Delete, Kind, Replace
from deltadeck_operator.api.fields import size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import dig
from deltadeck_operator.api.spec import Serving
from deltadeck_operator.api.status import Status
from deltadeck_operator.specs.access import Access, literal
from deltadeck_operator.specs.containers import Image, digest_of, marked, store_pod
from deltadeck_operator.specs.sizing import DISK, MIB, Wanted, memory_share, power_of_two, sized

_PORT = 8000
_DISK = "/var/cache/deltadeck"
_TLS = "/deltadeck/tls"
_PROGRAM_BYTES = 768 * MIB
_WORKER_BYTES = 256 * MIB


def _scheme(serving: Serving) -> str:
    return "https" if serving.tls_secret else "http"


def _command(serving: Serving, host_cache: int) -> list[str]:
    # An empty host is every address of the pod, of either family.
    options = ["--host=", f"--port={_PORT}", f"--disk={_DISK}/rows", f"--host-cache={host_cache}"]
    options += [f"--table={pattern}" for pattern in serving.tables]
    options += [f"--keys={table}={keys}" for table, keys in sorted((serving.keys or {}).items())]
    if serving.auto_keys:
        options.append("--keys=auto")
    if serving.step is not None:
        options.append(f"--step={serving.step}")
    if serving.workers > 1:
        options.append(f"--workers={serving.workers}")
    if serving.tls_secret:
        options += [f"--tls-cert={_TLS}/tls.crt", f"--tls-key={_TLS}/tls.key"]
    return ["deltadeck", "serve", *map(literal, options)]


def _container(observed: Observed, serving: Serving, status: Status) -> Manifest:
    def probe(path: str, **timing: int) -> Manifest:
        request = {"path": f"/v2/health/{path}", "port": _PORT, "scheme": _scheme(serving).upper()}
        return {"httpGet": request, "timeoutSeconds": 5, **timing}

    memory = size(serving.host_cache) + _PROGRAM_BYTES
    memory += _WORKER_BYTES * serving.workers if serving.workers > 1 else 0
    # The tables, and the changed rows of a refresh. The least is the same for any small state.
    disk = power_of_two(2 * (status.state_bytes or 1) + 1024 * MIB)
    limits: Wanted = {"memory": memory}
    requests = {"cpu": str(parse_quantity(serving.cpu) * serving.workers), **limits}
    requests[DISK] = serving.disk or disk
    resources = sized(requests, limits, serving.resources, observed.policies)
    host_cache = int(size(serving.host_cache) * memory_share(resources, memory))
    token = {"secretKeyRef": {"name": serving.token_secret, "key": "token"}}
    return {
        "name": "server",
        "command": _command(serving, host_cache),
        "resources": resources,
        "env": [
            {"name": "DELTADECK_SERVE_TOKEN", "valueFrom": token},
            {"name": "NUMBA_CACHE_DIR", "value": f"{_DISK}/numba"},
        ],
        "ports": [{"name": _scheme(serving), "containerPort": _PORT}],
        "startupProbe": probe("live", periodSeconds=1, failureThreshold=300),
        "readinessProbe": probe("ready", periodSeconds=2),
        "livenessProbe": probe("live", failureThreshold=6),
        # Answers until the Service has stopped sending requests here.
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}},
    }


def _deployment(observed: Observed, serving: Serving, status: Status, image: Image) -> Manifest:
    """Servers run the operator's own release, which reads the stores of every earlier one."""
    resource, container = observed.resource, _container(observed, serving, status)
    template = store_pod(resource, status.merge, serving, image, names.SERVING, container)
    (container,) = template["spec"]["containers"]
    container["volumeMounts"] = [m | {"readOnly": True} for m in container.get("volumeMounts", [])]
    own = Access([], [{"name": "cache", "mountPath": _DISK}], [{"name": "cache", "emptyDir": {}}])
    if serving.tls_secret:
        own.mounts.append({"name": "tls", "mountPath": _TLS, "readOnly": True})
        own.volumes.append({"name": "tls", "secret": {"secretName": serving.tls_secret}})
    own.apply(container, template["spec"])
    return {
        "replicas": serving.replicas,
        "selector": {"matchLabels": {names.SERVING: resource.name}},
        "template": template,
    }


def plan_serving(observed: Observed, status: Status, image: Image) -> list[Action]:
    resource, serving = observed.resource, observed.resource.spec.serving
    if serving is None:
        return [
            Delete(kind, found["metadata"]["name"], found["metadata"]["uid"])
            for kind, found in observed.serving.items()
        ]
    ports = [{"name": _scheme(serving), "port": _PORT}]
    wanted: dict[Kind, Manifest] = {
        "deployments": _deployment(observed, serving, status, image),
        "services": {"selector": {names.SERVING: resource.name}, "ports": ports},
    }
    actions: list[Action] = []
    for kind, spec in wanted.items():
        digest = digest_of([spec, serving.labels, serving.annotations])
        name, marks = f"{resource.name}-embeddings", {names.SPEC_DIGEST: digest}
        body = {
            "metadata": marked(resource.child(name, names.SERVING, marks), serving),
            "spec": spec,
        }
        found = observed.serving.get(kind)
        if found is None:
            actions.append(Create(kind, body))
        elif dig(found, "metadata", "annotations", names.SPEC_DIGEST) != digest:
            body["metadata"] |= {key: found["metadata"][key] for key in ("uid", "resourceVersion")}
            actions.append(Replace(kind, name, body))
    return actions
