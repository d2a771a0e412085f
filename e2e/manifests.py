"""The objects that the scenarios apply. All keep to the restricted Pod Security level."""

from pathlib import Path
from typing import Any

import yaml

from e2e.cluster.images import EXAMPLES
from e2e.cluster.tools import REPOSITORY

Manifest = dict[str, Any]

NAME = "run"
"""Of the resource, and of the workload, in each scenario's namespace."""
LABEL = {"deltadeck.io/checkpoint": NAME}
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true"}


def manifest(api: str, kind: str, name: str, **fields: Any) -> Manifest:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}


def variables(values: dict[str, str]) -> list[Manifest]:
    return [{"name": name, "value": value} for name, value in values.items()]


def example(path: str) -> dict[str, Manifest]:
    """The objects of one of the examples' files, by kind, on the image that the tests built."""
    text = (REPOSITORY / "examples" / path).read_text()
    objects = yaml.safe_load_all(text.replace("deltadeck-examples:0.3.0", EXAMPLES.tag))
    return {item["kind"]: item for item in objects}


def checkpoint(storage: Manifest, name: str = NAME, **spec: Any) -> Manifest:
    spec = {"storage": storage, "every": "1s", **spec}
    return manifest("deltadeck.io/v1alpha1", "DeltaCheckpoint", name, spec=spec)


def trainer_source() -> Manifest:
    source = Path(__file__).with_name("trainer.py").read_text()
    return manifest("v1", "ConfigMap", "trainer", data={"trainer.py": source})


def pod_spec(*command: str, image: str = EXAMPLES.tag, **env: str) -> Manifest:
    """A pod that runs `trainer.py`, unless another command is given."""
    container = {
        "name": "trainer",
        "image": image,
        "command": list(command) or ["python", "/e2e/trainer.py"],
        "env": variables(NO_METADATA | env),
        "volumeMounts": [{"name": "trainer", "mountPath": "/e2e"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    return {
        "restartPolicy": "Never",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": "trainer", "configMap": {"name": "trainer"}}],
    }


def idle() -> Manifest:
    """A pod that opens no Checkpointer, and stops when asked."""
    return pod_spec("sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait")


def on_node(name: str) -> Manifest:
    return {"nodeSelector": {"kubernetes.io/hostname": name}}


def pod(spec: Manifest, name: str = NAME, labels: dict[str, str] = LABEL) -> Manifest:
    return manifest("v1", "Pod", name, spec=spec) | {"metadata": {"name": name, "labels": labels}}


def job(spec: Manifest, name: str = NAME, **fields: Any) -> Manifest:
    template = {"metadata": {"labels": LABEL}, "spec": spec}
    return manifest("batch/v1", "Job", name, spec={"template": template, **fields})


def _rank_spec(ranks: int, index_label: str, **env: str) -> Manifest:
    spec = pod_spec(
        MASTER_ADDR=f"{NAME}-0.{NAME}", MASTER_PORT="29500", WORLD_SIZE=str(ranks), **env
    )
    index = {"fieldRef": {"fieldPath": f"metadata.labels['{index_label}']"}}
    spec["containers"][0]["env"].append({"name": "RANK", "valueFrom": index})
    # One rank on each node, where there are enough.
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname"}
    spread |= {"whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor"}
    spec["topologySpreadConstraints"] = [spread | {"labelSelector": {"matchLabels": LABEL}}]
    return spec | {"subdomain": NAME}


def _headless_service() -> Manifest:
    spec = {"clusterIP": "None", "selector": LABEL, "publishNotReadyAddresses": True}
    return manifest("v1", "Service", NAME, spec=spec)


def indexed_job(ranks: int, **pod_fields: Any) -> list[Manifest]:
    spec = _rank_spec(ranks, "batch.kubernetes.io/job-completion-index") | pod_fields
    size = {"completions": ranks, "parallelism": ranks}
    return [_headless_service(), job(spec, completionMode="Indexed", **size)]


def stateful_set(ranks: int) -> list[Manifest]:
    spec = _rank_spec(ranks, "apps.kubernetes.io/pod-index", LINGER="3600")
    fields = {
        "replicas": ranks,
        "serviceName": NAME,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": LABEL},
        "template": {"metadata": {"labels": LABEL}, "spec": spec | {"restartPolicy": "Always"}},
    }
    return [_headless_service(), manifest("apps/v1", "StatefulSet", NAME, spec=fields)]
