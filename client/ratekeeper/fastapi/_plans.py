"""Works out, once for each route, which of its `rate_limit` dependencies make one check."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_dependant
from fastapi.requests import HTTPConnection

from ratekeeper._async import AsyncClient
from ratekeeper._callbacks import Given
from ratekeeper._costs import Cost
from ratekeeper._request_attributes import Cap
from ratekeeper._types import Limit, Policy
from ratekeeper.shared.bounds import MAX_TOGETHER


@dataclass(eq=False)
class Terms:
    """The arguments of one `rate_limit`. Without `limits`, it checks the domain's rules."""

    client: AsyncClient
    attributes: Callable[[HTTPConnection], Given] | None
    cost: Cost
    estimate: bool
    limits: tuple[Limit, ...]
    cap: Cap
    on_failure: Policy | None
    # These are its plans, by the identity of each route's dependant.
    plans: dict[int, Plan] = field(default_factory=dict, repr=False)


class Plan(NamedTuple):
    """What a dependency does on one route."""

    joined: list[Terms]  # It checks for all of these, of which it is the first.
    is_followed: bool  # A later check may yet refuse the request.
    may_give_back: bool  # What this check has taken is then returned.
    route_name: str
    dependant: Dependant | None  # The plan keeps it alive, so that its identity is not reused.


def name_of(limit: Limit) -> str:
    """Return the name under which the service counts an inline limit."""
    return limit.name or limit.rate or f"{limit.concurrency} at once"


def in_order(dependant: Dependant, overrides: Mapping[Any, Any]) -> Iterator[Dependant]:
    """Yield a route's dependencies in the order in which FastAPI comes to them."""
    for each in dependant.dependencies:
        if overrides and each.call in overrides:
            each = get_dependant(path=each.path or "", call=overrides[each.call])
        yield from in_order(each, overrides)
        yield each


def plan_for(
    first: Terms, dependant: Dependant | None, overrides: Mapping[Any, Any], route_name: str
) -> Plan:
    """Join a dependency with those that follow it directly.

    Any other dependency ends the run, since the `attributes` of those after it may need its work.
    """
    steps: list[Dependant] = []
    for each in in_order(dependant, overrides) if dependant else ():
        if not (each.use_cache and any(each.call is step.call for step in steps)):
            steps.append(each)
    calls: list[object] = [step.call for step in steps]
    start = calls.index(first) if first in calls else len(steps)
    joined, later = [first], steps[start + 1 :]
    while later and isinstance(terms := later[0].call, Terms):
        if _lifetime(later[0]) != _lifetime(steps[start]) or not _can_join(joined, terms):
            break
        joined.append(terms)
        del later[0]
    is_followed = any(isinstance(step.call, Terms) for step in later)
    # An estimate would change how a rule goes by the response, and some limits count refusals.
    is_refundable = all(
        each.limits and not any(limit.count_denied for limit in each.limits) for each in joined
    )
    return Plan(joined, is_followed, is_followed and is_refundable, route_name, dependant)


def _lifetime(step: Dependant) -> str:
    return getattr(step, "scope", None) or "request"


def _can_join(joined: list[Terms], other: Terms) -> bool:
    first, together = joined[0], [*joined, other]
    limits = [limit for each in together for limit in each.limits]
    return (
        other.client is first.client
        and (other.cost, other.estimate) == (first.cost, first.estimate)
        and other.on_failure == first.on_failure
        and sum(not each.limits for each in together) <= 1
        and len(limits) <= MAX_TOGETHER
        # The service takes no two different limits of one name in a check.
        and len(set(limits)) == len(set(map(name_of, limits)))
    )
