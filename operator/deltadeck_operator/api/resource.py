"""A DeltaCheckpoint as read from the API server."""

from dataclasses import dataclass

import msgspec

from deltadeck.reports import Directives
from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.spec import Spec
from deltadeck_operator.api.status import Status


@dataclass(frozen=True)
class Resource:
    metadata: Manifest
    spec: Spec
    status: Status

    @classmethod
    def parse(cls, body: Manifest) -> "Resource":
        status = Status.model_validate(body.get("status", {}))
        return cls(body["metadata"], Spec.model_validate(body["spec"]), status)

    @property
    def name(self) -> str:
        return str(self.metadata["name"])

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.get("annotations") or {}

    def directives(self, status: Status, exit_generation: int = 0) -> str:
        """What running pods are asked, as the JSON that their sidecars read."""
        rollback = status.rollback
        name = f"{names.KIND}/{self.metadata['uid']}/{rollback.number}"
        directives = Directives(
            every=None if self.spec.every is None else str(self.spec.every),
            suspend=self.spec.suspend,
            save_request=self.annotations.get(names.SAVE, ""),
            bound=self.spec.merge.bound,
            exit_generation=exit_generation,
            rollback=None if rollback.step is None else (name, rollback.step),
        )
        return msgspec.json.encode(directives).decode()

    @property
    def reference(self) -> Manifest:
        return {
            "apiVersion": f"{names.GROUP}/{names.VERSION}",
            "kind": names.KIND,
            "name": self.name,
            "uid": self.metadata["uid"],
        }

    def child(self, name: str, label: str, annotations: dict[str, str]) -> Manifest:
        """The metadata of an object that is deleted with the resource."""
        return {
            "name": name,
            "labels": {label: self.name},
            "annotations": annotations,
            "ownerReferences": [{**self.reference, "controller": True}],
        }
