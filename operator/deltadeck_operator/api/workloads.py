"""Which pods train together, and who restarts them."""

from deltadeck_operator.api import names
from deltadeck_operator.api.jobs import RAISED_BACKOFF_LIMIT
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod

_JOBSET = "jobset.sigs.k8s.io/jobset-name"
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/name"
# Launchers whose pods have several owners, or owners that are replaced on a restart: the label
# that names the whole, and the one that tells it from an earlier namesake.
_LAUNCHERS = [
    ("Group", names.POD_GROUP, ""),
    ("JobSet", _JOBSET, "jobset.sigs.k8s.io/jobset-uid"),
    ("LeaderWorkerSet", _LEADER_WORKER_SET, ""),
]


def identify(pod: Pod, token: str) -> str:
    """A name, as `kind/name/instance`, that every pod of a workload has and that outlives them.

    A bare pod has no uid at admission: `token` stands in, and its copies inherit it.
    """
    for kind, name, instance in _LAUNCHERS:
        if name in pod.labels:
            return f"{kind}/{pod.labels[name]}/{pod.labels.get(instance, '')}"
    owner = pod.owner
    if not owner:
        itself = f"Pod/{pod.name}/"
        return pod.workload if pod.workload.startswith(itself) else itself + token
    if owner["kind"] == "ReplicaSet" and (revision := pod.labels.get("pod-template-hash")):
        return f"Deployment/{owner['name'].removesuffix(f'-{revision}')}/"
    # An MPIJob's launcher belongs to a Job, and its workers to the MPIJob.
    if pod.labels.get("training.kubeflow.org/operator-name") == "mpi-operator":
        return f"MPIJob/{pod.labels.get('training.kubeflow.org/job-name')}/"
    return f"{owner['kind']}/{owner['name']}/{owner['uid']}"


def describe(workload: str) -> str:
    """A workload for people to read, as `Job dlrm`."""
    return " ".join(workload.split("/")[:2])


def restarts_its_own_group(pod: Pod) -> bool:
    """Whether the pod's launcher, and not the operator, deals with the peers of a failed pod.

    A JobSet acts only once one of its Jobs has failed, so only if that Job has rules of its own.
    Ray restarts trainers inside pods that stay.
    """
    failing_job = _JOBSET in pod.labels and names.BUDGET not in pod.annotations
    return failing_job or _LEADER_WORKER_SET in pod.labels or in_ray(pod)


def in_ray(pod: Pod) -> bool:
    return "ray.io/cluster" in pod.labels


def is_running_ray_head(pod: Pod) -> bool:
    """Such a pod is never stopped: a RayJob may never create it again."""
    runs = pod.live and not pod.deleting and (pod.restarts_containers or not pod.crash)
    return runs and pod.labels.get("ray.io/node-type") == "head"


def is_outgoing(pod: Pod, revision: str) -> bool:
    """Whether a Deployment's rolling update is replacing this pod, which is no peer of the new."""
    return pod.owner.get("kind") == "ReplicaSet" and pod.revision != revision


def in_job(pod: Pod) -> bool:
    return (pod.owner.get("apiVersion"), pod.owner.get("kind")) == ("batch/v1", "Job")


def on_our_budget(pod: Pod, job: Manifest | None) -> bool:
    """Whether the pod's Job leaves the counting of failures to `spec.recovery`.

    A limit that its user has set on the Job since its creation is in force from then on.
    """
    raised = job is not None and job["spec"].get("backoffLimit") == RAISED_BACKOFF_LIMIT
    return raised and names.BUDGET in pod.annotations


def earlier_peer(pod: Pod, others: list[Pod]) -> str | None:
    """Names a pod with whose trainers this new pod's have to form one process group, if any.

    Launchers whose pods have different roles are left out: only one of those pods may train.
    """
    indexes = ("batch.kubernetes.io/job-completion-index", "jobset.sigs.k8s.io/job-index")
    if indexes[0] in pod.labels:
        first = all(pod.labels.get(label, "0") == "0" for label in indexes)
        return None if first else "the pod of index 0"
    if pod.owner.get("kind") not in (None, "Job", "StatefulSet", "ReplicaSet"):
        return None
    for other in others:
        sibling = other.owner.get("uid") == pod.owner.get("uid") and other.name != pod.name
        training = other.live and not (other.deleting or other.crash)
        if sibling and (training or (in_job(pod) and other.succeeded)):
            return f"pod {other.name}"
    return None
