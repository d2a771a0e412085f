"""Works out the requests and limits of our containers, so that their namespace admits them."""

import math
from decimal import Decimal

from kubernetes.utils import parse_quantity

from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Policies
from deltadeck_operator.api.pod_settings import Resources
from deltadeck_operator.api.pods import dig

MIB = 2**20
DISK = "ephemeral-storage"
Wanted = dict[str, int | str]


def sized(requests: Wanted, limits: Wanted, given: Resources, policies: Policies) -> Manifest:
    """A container's `resources`: what we want, within the policies, and then what is `given`."""
    asked, capped = (part.model_dump(exclude_none=True) for part in (given.requests, given.limits))
    resources: Manifest = {"requests": {}, "limits": {}}
    for name in requests | asked | capped:
        request = parse_quantity(asked.get(name) or requests.get(name) or capped[name])
        limit = parse_quantity(limits[name]) if name in limits else None
        request, limit = _within(policies, name, request, limit)
        if name in capped:
            limit = parse_quantity(capped[name])
            request = limit if requests.get(name) == limits.get(name) else min(request, limit)
        if name in asked:
            request = parse_quantity(asked[name])
        resources["requests"][name] = _quantity(name, request)
        if limit is not None:
            resources["limits"][name] = _quantity(name, max(request, limit))
    return resources


def memory_share(resources: Manifest, wanted: int) -> float:
    """The part of the `wanted` memory that a container gets. Its buffers must shrink as much."""
    return min(1.0, float(parse_quantity(resources["limits"]["memory"]) / wanted))


def power_of_two(size: int) -> int:
    """Rounds up, so that a size that grows slowly seldom changes an object."""
    return 1 << max(size - 1, 0).bit_length()


def _within(
    policies: Policies, name: str, request: Decimal, limit: Decimal | None
) -> tuple[Decimal, Decimal | None]:
    rules = [
        rule
        for limit_range in policies.limit_ranges
        for rule in dig(limit_range, "spec", "limits") or []
        if rule["type"] in ("Container", "Pod")
    ]

    def bounds(kind: str) -> list[Decimal]:
        return [parse_quantity(bound) for rule in rules if (bound := dig(rule, kind, name))]

    hard = (dig(quota, "spec", "hard", f"limits.{name}") for quota in policies.quotas)
    quotas = list(map(parse_quantity, filter(None, hard)))
    # A quota demands a limit, and a default limit that is below our request is invalid.
    if limit is None and (quotas or any(map(bounds, ("default", "max", "maxLimitRequestRatio")))):
        # One core, unless that would take much of a quota that the trainer needs too.
        cores = min([Decimal(1), *(quota / 4 for quota in quotas)])
        limit = max(request, cores) if name == "cpu" else request
    request = max([request, *bounds("min")])
    if limit is None:
        return request, None
    limit = min([max(limit, request), *bounds("max")])
    least = [limit / ratio for ratio in bounds("maxLimitRequestRatio")]
    return min(max([request, *least]), limit), limit


def _quantity(name: str, amount: Decimal) -> str:
    if name == "cpu":
        return f"{math.ceil(amount * 1000)}m"
    return f"{amount // MIB:.0f}Mi" if amount % MIB == 0 else str(math.ceil(amount))
