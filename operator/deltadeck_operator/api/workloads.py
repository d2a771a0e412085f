"""Which pods train together, and who restarts them."""

from deltadeck_operator.api import names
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
    return _JOBSET in pod.labels or _LEADER_WORKER_SET in pod.labels


def in_job(pod: Pod) -> bool:
    return (pod.owner.get("apiVersion"), pod.owner.get("kind")) == ("batch/v1", "Job")


def on_our_budget(pod: Pod) -> bool:
    """Whether its Job leaves the counting of failures to `spec.recovery`."""
    return in_job(pod) and names.BUDGET in pod.annotations
