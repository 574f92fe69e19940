"""What a `rate_limit` dependency does for each request."""

import logging
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager
from typing import Final, TypeAlias

from fastapi import Response
from fastapi.requests import HTTPConnection

from ratekeeper._codec import encode_together
from ratekeeper._costs import Cost, amounts_of, no_cost
from ratekeeper._passage import PASSAGE, Passage, Passed, service_of
from ratekeeper._responses import reporting
from ratekeeper._scope import Scope, read_scope
from ratekeeper._tightest import tightest, tightest_headers
from ratekeeper._types import Attributes, Decision, Limit, RateLimited
from ratekeeper.fastapi._errors import UNSHOWN, extend_handlers, refusal_error, status_of
from ratekeeper.fastapi._plans import Plan, Terms, plan_for
from ratekeeper.fastapi._routes import bucket_name, route_of

log = logging.getLogger("ratekeeper")

_Part: TypeAlias = tuple[Attributes, Limit]

_PROGRESS: Final = "ratekeeper.dependencies"
_SHOWN_FIELDS: Final = (
    *("reason", "limit", "remaining", "reset_after"),
    *("_rate", "_refill_after", "_others", "_hides_limits"),
)


class _Progress:
    """What a request's dependencies have done so far. It lasts as long as the first of them."""

    __slots__ = ("charged", "decided", "passage", "refundable")

    def __init__(self, passage: Passage) -> None:
        self.passage = passage
        self.decided: dict[Terms, Decision] = {}
        self.charged: list[tuple[Hashable, Cost, _Part, Decision]] = []
        self.refundable: list[tuple[Decision, Cost]] = []

    def charging(self, terms: Terms, part: _Part) -> Decision | None:
        """Return the decision of the check that has charged an inline limit already, if any."""
        same = service_of(terms.client), terms.cost, part
        return next((each[3] for each in self.charged if each[:3] == same), None)

    def give_back(self) -> None:
        """Have each earlier estimate settled at nothing, which its hold does as it ends."""
        for decision, cost in self.refundable:
            if decision._used is not None:
                decision.used_so_far(no_cost(cost))
                decision.used_so_far(0)  # Beside named costs, the request has a plain one.


class Dependency(Terms):
    """Checks a request, for itself and for the dependencies that are joined to it."""

    async def __call__(
        self, request: HTTPConnection, response: Response
    ) -> AsyncIterator[Decision]:
        scope = request.scope
        progress: _Progress | None = scope.get(_PROGRESS)
        if progress and self in progress.decided:
            yield progress.decided[self]
            return
        is_first, is_alone = progress is None, PASSAGE not in scope
        if progress is None:
            progress = scope[_PROGRESS] = _Progress(Passage() if is_alone else scope[PASSAGE])
            extend_handlers(scope)
            if is_alone:
                scope[UNSHOWN] = progress.passage.decisions
        try:
            plan = self._plan(scope)
            parts = self._parts(request, plan)
            if known := self._already_charged(progress, plan, parts):
                yield known
                return
            async with self._holding(request, progress, plan, parts) as decision:
                self._note(progress, plan, parts, decision)
                if not is_alone:
                    yield decision
                    return
                response.headers.update(dict(tightest_headers(progress.passage.decisions)))
                try:
                    yield decision
                except Exception as error:
                    with reporting():
                        await self.client.report(decision, status_of(error))
                    raise
                # A guess of 200 could clear the count of a wrong password that got a returned 401.
                if decision._ticket and self.client._knows_rules:
                    self._warn_once(getattr(route_of(scope), "path", ""))
        except RateLimited as refusal:
            if self in progress.decided:  # The route has raised it, for a check of its own.
                raise
            progress.passage.decisions.append(refusal.decision)
            progress.give_back()
            raise refusal_error(refusal.decision) from None
        finally:
            if is_first:
                del scope[_PROGRESS]  # An outer layer may run the same scope again.

    def _plan(self, scope: Scope) -> Plan:
        dependant = getattr(route_of(scope), "dependant", None)
        plan = self.plans.get(id(dependant))
        if plan is None:
            plan = self.plans[id(dependant)] = plan_for(self, dependant, {}, bucket_name(scope))
        if overrides := getattr(scope.get("app"), "dependency_overrides", None):
            return plan_for(self, dependant, overrides, plan.route_name)
        return plan

    def _parts(self, request: HTTPConnection, plan: Plan) -> list[_Part]:
        """Return the inline limits of the check, each with the attributes that name its bucket."""
        parts: list[_Part] = []
        for each in plan.joined:
            if not each.limits:
                continue
            if each.attributes:
                own = each.attributes(request)
            else:  # Anything else in the request would let a caller pick a fresh bucket.
                peer = request.scope.get("client")
                own = {"route": plan.route_name, "client_ip": peer[0] if peer else None}
            parts += [(own, limit) for limit in each.limits]
        return parts

    def _already_charged(
        self, progress: _Progress, plan: Plan, parts: list[_Part]
    ) -> Decision | None:
        """Drop the parts that the request has paid for. If nothing is left, return a decision."""
        if not progress.charged or self.estimate:
            return None
        earlier = [progress.charging(self, part) for part in parts]
        parts[:] = [part for part, known in zip(parts, earlier, strict=True) if not known]
        if parts or not all(each.limits for each in plan.joined):
            return None
        decision = tightest([each for each in earlier if each])
        progress.decided.update(dict.fromkeys(plan.joined, decision))
        return decision

    def _holding(
        self, request: HTTPConnection, progress: _Progress, plan: Plan, parts: list[_Part]
    ) -> AbstractAsyncContextManager[Decision]:
        client, estimate = self.client, self.estimate or plan.may_give_back
        for each in plan.joined:
            if not each.limits:
                own = each.attributes(request) if each.attributes else None
                sent, more = progress.passage.rule_check(
                    client, read_scope, request.scope, each.cap, own
                )
                more += encode_together(parts)
                return client._hold(sent, self.cost, None, self.on_failure, estimate, None, more)
        (attributes, limit), more = parts[0], encode_together(parts[1:])
        return client._hold(attributes, self.cost, limit, self.on_failure, estimate, None, more)

    def _note(
        self, progress: _Progress, plan: Plan, parts: list[_Part], decision: Decision
    ) -> None:
        """Record a check that has passed, for the dependencies and the middleware around it."""
        passage, is_on_rules = progress.passage, False
        for each in plan.joined:
            progress.decided[each] = decision
            is_on_rules = is_on_rules or not each.limits
        if is_on_rules and decision.limit is None and (met := passage.on_rules_of(self.client)):
            # Earlier checks have charged all the limits, but the route still wants their state.
            known = tightest([each.decision for each in met])
            for name in _SHOWN_FIELDS:
                setattr(decision, name, getattr(known, name))
        named = () if isinstance(self.cost, int) else amounts_of(self.cost)
        passage.add(Passed(self.client, decision, is_on_rules, None, self.estimate, named))
        if self.estimate or plan.may_give_back:
            progress.refundable.append((decision, self.cost))
        if plan.may_give_back and not self.estimate:
            decision.used_so_far(self.cost)  # Unsettled, its receipt would stay in Redis for a day.
        if plan.is_followed:
            service = service_of(self.client)
            progress.charged += [(service, self.cost, part, decision) for part in parts]

    def _warn_once(self, route: str) -> None:
        if route not in self.warned:
            self.warned.add(route)
            log.error(
                "a limit on %s goes by the response, but a FastAPI dependency cannot see a "
                "response that its route returns: the status is not counted, and Ratekeeper-Cost "
                "is neither counted nor removed. Call "
                "app.add_middleware(ratekeeper.asgi.ReportMiddleware)",
                route,
            )
