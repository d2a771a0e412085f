"""Turns the pydantic models into the CustomResourceDefinition."""

from pydantic import BaseModel

from deltadeck_operator.api import names
from deltadeck_operator.api.fields import rules
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.spec import Spec
from deltadeck_operator.api.status import Status

_DESCRIPTION = (
    f"Protects the training pods that have the label {names.CHECKPOINT}=NAME: they get a sidecar "
    "that stores delta checkpoints, and are restarted from the newest one when they fail."
)
_NAME_RULE = (
    "size(self.metadata.name) <= 63",
    "the name is a label's value, so write at most 63 characters",
)
_SERVING_RULE = (
    "!has(self.spec.serving) || self.metadata.name.matches('^[a-z][-a-z0-9]{0,51}$')",
    "with serving the name is a Service's: write a letter first, no dots, 52 characters at most",
)


def _column(name: str, kind: str, path: str, priority: int = 0) -> Manifest:
    return {"name": name, "type": kind, "jsonPath": path, "priority": priority}


_PROTECTED = '.status.conditions[?(@.type=="Protected")]'
_COLUMNS = [
    _column("Protected", "string", f"{_PROTECTED}.status"),
    _column("Reason", "string", f"{_PROTECTED}.reason"),
    _column("Step", "integer", ".status.lastStep"),
    _column("Checkpoint", "date", ".status.lastCheckpointTime"),
    _column("Restarts", "integer", ".status.restarts"),
    _column("Age", "date", ".metadata.creationTimestamp"),
    _column("Stalled%", "number", ".status.stalledPercent", priority=1),
    _column("Stored", "integer", ".status.storedBytes", priority=1),
    _column("URI", "string", ".spec.storage.uri", priority=1),
    _column("Claim", "string", ".spec.storage.claimName", priority=1),
    _column("Message", "string", f"{_PROTECTED}.message", priority=1),
]


def _structural(node: Manifest, definitions: Manifest) -> Manifest:
    """JSON Schema as Kubernetes takes it: no references, no null, and OpenAPI 3.0's bounds."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if node.get("default", ...) is None:
        del node["default"]
    if "exclusiveMinimum" in node:
        node |= {"minimum": node["exclusiveMinimum"], "exclusiveMinimum": True}
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    if "properties" in node:
        node["properties"] = {k: _structural(v, definitions) for k, v in node["properties"].items()}
        if "default" in node:
            node["default"] = {}  # The API server fills in the fields' own defaults.
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = _structural(node[key], definitions)
    return node


def schema_of(model: type[BaseModel], description: str) -> Manifest:
    schema = model.model_json_schema()
    definitions = schema.pop("$defs")
    return _structural(schema | {"description": description}, definitions)


def crd() -> Manifest:
    schema = {
        "type": "object",
        "description": _DESCRIPTION,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": schema_of(Spec, "Where and how often to checkpoint, and how to recover."),
            "status": schema_of(Status, "What the operator last saw."),
        },
        **rules(_NAME_RULE, _SERVING_RULE),
    }
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": _COLUMNS,
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names.PLURAL}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": names.KIND,
                "plural": names.PLURAL,
                "singular": names.KIND.lower(),
                "shortNames": ["dckpt"],
            },
            "versions": [version],
        },
    }
