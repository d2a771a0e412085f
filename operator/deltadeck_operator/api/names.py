"""The names by which our objects and marks are known in a cluster."""

from typing import Any

Manifest = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""

GROUP = "deltadeck.io"
VERSION = "v1alpha1"
KIND = "DeltaCheckpoint"
PLURAL = "deltacheckpoints"

# Labels and annotations that users write.
CHECKPOINT = f"{GROUP}/checkpoint"
"""Label of a pod: the resource that protects it."""
POD_GROUP = f"{GROUP}/group"
"""Label of pods that train together and have no common owner."""
SAVE = f"{GROUP}/save"
"""Annotation of a resource: each new value asks for a checkpoint now."""
ROLLBACK = f"{GROUP}/rollback"
"""Annotation of a resource: each new value restarts the workload from that step or tag."""
READ = f"{GROUP}/read"
"""Label of a pod: the resource whose store it may read."""

# Those that the operator writes.
WORKLOAD = f"{GROUP}/workload"
CONTAINER = f"{GROUP}/container"
"""The containers that may train, with commas between their names."""
DIRECTIVES = f"{GROUP}/directives"
PINNED = f"{GROUP}/pinned"
"""The pod came with its `nodeName`: a copy keeps it, and cannot have a scheduling gate."""
BUDGET = f"{GROUP}/restart-budget"
"""On a Job's pod template: `spec.recovery` limits its restarts, in place of `backoffLimit`."""
REPLACES = f"{GROUP}/replaces"
"""On a PodTemplate: the uid of the bare pod that is to be created again from it."""
MERGE = f"{GROUP}/merge"
"""Label of a merge Job and its pods: their resource."""
MERGE_NUMBER = f"{GROUP}/merge-number"
MERGE_REASON = f"{GROUP}/merge-reason"
SERVING = f"{GROUP}/serving"
"""Label of an embedding server's Deployment, Service and pods: their resource."""
SPEC_DIGEST = f"{GROUP}/spec-digest"

GATE = f"{GROUP}/recovery"
"""The scheduling gate that holds a replacement until the pods before it have gone."""
SIDECAR = "deltadeck"
"""The injected container, and its port."""
