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
    def directives(self) -> str:
        """What running pods are asked, as the JSON that their sidecars read."""
        every = None if self.spec.every is None else str(self.spec.every)
        request = self.metadata.get("annotations", {}).get(names.SAVE, "")
        return msgspec.json.encode(Directives(every, self.spec.suspend, request)).decode()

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
