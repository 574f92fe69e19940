"""What a `rate_limit` dependency does for each request."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Final

from fastapi import Response
from fastapi.requests import HTTPConnection

from ratekeeper._callbacks import resolved
from ratekeeper._codec import encode_together
from ratekeeper._costs import Cost, amounts_of, no_cost
from ratekeeper._passage import PASSAGE, Passage, Passed
from ratekeeper._request_attributes import Cap
from ratekeeper._responses import reporting
from ratekeeper._scope import Scope, read_scope
from ratekeeper._tightest import tightest, tightest_headers
from ratekeeper._types import Attributes, ConfigurationError, Decision, RateLimited
from ratekeeper.asgi import ReportMiddleware
from ratekeeper.fastapi._errors import UNSHOWN, extend_handlers, refusal_error, status_of
from ratekeeper.fastapi._ledger import Ledger, Part, Payment
from ratekeeper.fastapi._plans import Plan, Terms, plan_for
from ratekeeper.fastapi._routes import bucket_name, route_of

log = logging.getLogger("ratekeeper")

type _OnRules = tuple[Cap, Attributes | None]

_PROGRESS: Final = "ratekeeper.dependencies"
_SHOWN_FIELDS: Final = (
    *("reason", "limit", "remaining", "reset_after"),
    *("_rate", "_refill_after", "_others", "_hides_limits"),
)


class _Progress:
    """What a request's dependencies have done so far. It lasts as long as the first of them."""

    __slots__ = ("decided", "ledger", "passage", "refundable")

    def __init__(self, passage: Passage) -> None:
        self.passage = passage
        self.decided: dict[Terms, Decision] = {}
        self.ledger = Ledger()
        self.refundable: list[tuple[Decision, Cost]] = []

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
            parts, on_rules = await self._parts(request, plan)
            short: list[Payment] = []
            if progress.ledger:
                parts, whole, short = progress.ledger.split(self, parts, bool(on_rules))
                if not (parts or on_rules):
                    known = tightest([each.decision for each in whole])
                    progress.decided.update(dict.fromkeys(plan.joined, known))
                    yield known
                    return
                if short:  # A refund of this check would return the earlier one's share again.
                    plan = plan._replace(may_give_back=False)
            async with self._holding(scope, progress, plan, parts, on_rules, short) as decision:
                self._note(progress, plan, parts, short, decision)
                if not is_alone:
                    yield decision
                    return
                response.headers.update(dict(tightest_headers(progress.passage.decisions)))
                if decision._ticket and self.client._knows_rules:
                    _report_from_now_on(scope)
                # A returned response goes unreported: a guess of 200 could clear a wrong password.
                try:
                    yield decision
                except Exception as error:
                    with reporting():
                        await self.client.report(decision, status_of(error))
                    raise
        except RateLimited as refusal:
            if self in progress.decided:  # The route has raised it, for a check of its own.
                raise
            progress.passage.decisions.append(refusal.decision)
            progress.give_back()
            raise refusal_error(refusal.decision, "origin" in request.headers) from None
        except ConfigurationError:
            if self not in progress.decided:
                progress.give_back()
            raise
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

    async def _parts(
        self, request: HTTPConnection, plan: Plan
    ) -> tuple[list[Part], _OnRules | None]:
        """Return the check's inline limits, and what it asks of the domain's rules, if anything."""
        parts: list[Part] = []
        on_rules = None
        for each in plan.joined:
            own = await resolved(each.attributes(request)) if each.attributes else None
            if not each.limits:
                on_rules = each.cap, own
                continue
            if not each.attributes:  # Anything else would let a caller pick a fresh bucket.
                peer = request.scope.get("client")
                own = {"route": plan.route_name, "client_ip": peer[0] if peer else None}
            if own is None:
                raise TypeError("with `limit`, `attributes` must return a mapping, not None")
            parts += [(own, limit) for limit in each.limits]
        return parts, on_rules

    def _holding(
        self,
        scope: Scope,
        progress: _Progress,
        plan: Plan,
        parts: list[Part],
        on_rules: _OnRules | None,
        short: list[Payment],
    ) -> AbstractAsyncContextManager[Decision]:
        client, estimate = self.client, self.estimate or plan.may_give_back
        paid = b"".join(map(Payment.encoded, short)) if short else b""
        if on_rules:
            sent, more = progress.passage.rule_check(client, read_scope, scope, *on_rules)
            more += encode_together(parts) + paid
            return client._hold(sent, self.cost, None, self.on_failure, estimate, None, more)
        (attributes, limit), more = parts[0], encode_together(parts[1:]) + paid
        return client._hold(attributes, self.cost, limit, self.on_failure, estimate, None, more)

    def _note(
        self,
        progress: _Progress,
        plan: Plan,
        parts: list[Part],
        short: list[Payment],
        decision: Decision,
    ) -> None:
        """Record a check that has passed, for the dependencies and the middleware around it."""
        passage, is_on_rules = progress.passage, False
        for each in plan.joined:
            progress.decided[each] = decision
            is_on_rules = is_on_rules or not each.limits
        if decision.limit is None:
            on_rules = passage.on_rules_of(self.client) if is_on_rules else []
            _show_earlier(decision, [e.decision for e in short] + [e.decision for e in on_rules])
        named = () if isinstance(self.cost, int) else amounts_of(self.cost)
        passage.add(Passed(self.client, decision, is_on_rules, None, self.estimate, named))
        if self.estimate or plan.may_give_back:
            progress.refundable.append((decision, self.cost))
        if plan.may_give_back and not self.estimate:
            decision.used_so_far(self.cost)  # Unsettled, its receipt would stay in Redis for a day.
        if plan.is_followed:
            progress.ledger.add(self, parts, decision)


def _report_from_now_on(scope: Scope) -> None:
    """Put ReportMiddleware round the running application, since no dependency sees a response."""
    app = scope["app"]
    if not isinstance(app.middleware_stack, ReportMiddleware):
        app.middleware_stack = ReportMiddleware(app.middleware_stack)
        log.warning(
            "a limit on %s goes by the response, so ReportMiddleware has been added. It misses the "
            "responses that are under way. To have those counted too, call "
            "app.add_middleware(ratekeeper.asgi.ReportMiddleware)",
            getattr(route_of(scope), "path", ""),
        )


def _show_earlier(decision: Decision, earlier: list[Decision]) -> None:
    """Give a decision the state of its limits, when earlier checks have charged them all."""
    if earlier:
        known = tightest(earlier)
        for name in _SHOWN_FIELDS:
            setattr(decision, name, getattr(known, name))
