"""Turns the annotation `deltadeck.io/rollback` into a step that new pods restore, once."""

from datetime import timedelta

from deltadeck.reports import SidecarStatus
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Announce
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.status import Rollback, Status

# A tag that was set just before the request has to reach rank 0's sidecar, and then us.
_LOOKUP_TIME = timedelta(seconds=12)
_MAX_DIGITS = 18


def decide_rollback(observed: Observed, status: Status) -> Announce | None:
    """The event that accepts or, as a warning, refuses a request. None if there is no news."""
    request = observed.resource.annotations.get(names.ROLLBACK, "").strip()[:200]
    if request != status.rollback.request:
        asked_at = observed.now if request else None
        status.rollback = Rollback(
            request=request, number=status.rollback.number, asked_at=asked_at
        )
    record, store = status.rollback, observed.store
    if record.asked_at is None:
        return None
    step = _step_of(request, store)
    # Deleting and applying a manifest with an old annotation must not undo the training since.
    new_resource = observed.resource.status.observed_generation is None
    known_step = request == str(step) and step in store.steps
    if not (new_resource or known_step) and observed.now < record.asked_at + _LOOKUP_TIME:
        return None
    record.asked_at = None
    if new_resource:
        problem = "the resource was created with it; remove the annotation and set it again"
    elif step is None:
        tags = ", ".join(tag for found in store.checkpoints for tag in found.tags) or "none"
        problem = f"it is no step, and the tags that a running sidecar reports are: {tags}"
    elif store.steps and step not in store.steps:
        newest = ", ".join(map(str, store.steps[-10:]))
        problem = f"step {step} has no checkpoint; the newest are {newest}"
    else:
        record.step, record.number = step, record.number + 1
        return Announce("RollingBack", f"training restarts from step {step}")
    return Announce("RollbackRefused", f"no rollback to {request!r}: {problem}", warning=True)


def _step_of(request: str, store: SidecarStatus) -> int | None:
    if request.isascii() and request.isdigit() and len(request) <= _MAX_DIGITS:
        return int(request)
    return next((found.step for found in store.checkpoints if request in found.tags), None)
