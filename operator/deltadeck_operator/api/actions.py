"""The changes that a decision can ask for. Each is safe to repeat."""

from dataclasses import dataclass
from typing import Literal

from deltadeck_operator.api.names import Manifest

Kind = Literal[
    "pods",
    "podtemplates",
    "jobs",
    "events",
    "leases",
    "deployments",
    "services",
    "deltacheckpoints",
    "limitranges",
    "resourcequotas",
    "mutatingwebhookconfigurations",
]


@dataclass(frozen=True)
class Create:
    kind: Kind
    body: Manifest


@dataclass(frozen=True)
class Patch:
    """A strategic merge patch. Its uid keeps it off a later object of the same name."""

    kind: Kind
    name: str
    uid: str
    changes: Manifest


@dataclass(frozen=True)
class Replace:
    kind: Kind
    name: str
    body: Manifest


@dataclass(frozen=True)
class Delete:
    kind: Kind
    name: str
    uid: str
    grace_seconds: int | None = None


@dataclass(frozen=True)
class Announce:
    """An event on the resource."""

    reason: str
    message: str
    warning: bool = False


Action = Create | Patch | Replace | Delete | Announce
