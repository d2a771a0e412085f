"""The questions that we ask of a Job, whether it trains or merges."""

from datetime import datetime

from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import dig, named

DEFAULT_BACKOFF_LIMIT = 6
RAISED_BACKOFF_LIMIT = 10_000
"""Out of reach while the operator counts, and still an end if the operator is uninstalled."""

# A Job gets the second of each pair only once its pods have gone, which a lost node delays.
_SUCCEEDED = ("SuccessCriteriaMet", "Complete")
_FAILED = ("FailureTarget", "Failed")


def ending_of(job: Manifest) -> Manifest:
    """The condition that says how the Job ended. Empty while it runs."""
    conditions = dig(job, "status", "conditions") or []
    held = (c for c in conditions if c["status"] == "True" and c["type"] in _SUCCEEDED + _FAILED)
    return next(held, {})


def succeeded(job: Manifest) -> bool:
    return ending_of(job).get("type") in _SUCCEEDED


def suspended(job: Manifest) -> bool:
    return bool(dig(job, "spec", "suspend"))


def suspended_after(job: Manifest, time: datetime) -> bool:
    """Whether the Job is suspended now, or has been suspended and resumed since `time`."""
    condition = named(dig(job, "status", "conditions"), "Suspended", "type")
    changed = condition.get("lastTransitionTime")
    return suspended(job) or bool(changed and datetime.fromisoformat(changed) > time)
