"""The one way from a request to its verdict."""

from collections.abc import Sequence
from math import inf
from typing import Final

from ratekeeper_server.charges import (
    FORCE,
    NO_CHARGES,
    REFUND,
    RELEASE,
    RENEW,
    TAKE,
    Charges,
    Kind,
    by_column,
    one_by_one,
    plan_of,
)
from ratekeeper_server.engine import PATIENCE, Backend, Job
from ratekeeper_server.limiter import receipts
from ratekeeper_server.limiter.listeners import Checks, FollowUps, Inspections
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.limiter.request import Options, Replier, Request
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.limiter.verdict import (
    DENIAL,
    Reason,
    no_limit,
    refusal,
)
from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES, Algorithm, Response
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.inline import inline_subject
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import NO_RULE, Bucket, Denied, Match, TooLarge
from ratekeeper_server.store.leases import claim_charges, read_lease_id
from ratekeeper_server.text import printable, quoted, text_of

_CHECK: Final = Kind.CHECK  # Reading an enum's member is slow.


class UnknownDomain(Exception):
    """The caller's set-up names a domain that it cannot use. That must not turn limits off."""


class Limiter:
    """Applies the rules, the overrides and the failure policy, and issues leases and receipts."""

    def __init__(
        self, rules: LiveRules, overrides: OverrideTable, backend: Backend, max_delay: float
    ) -> None:
        """A request without a timeout is delayed for `max_delay` seconds at most."""
        self.tally = Tally()
        self._rules = rules
        self._overrides = overrides
        self._backend = backend
        self._max_delay = max_delay
        self._checks = Checks(self.tally, backend)
        self._follow_ups = FollowUps(self.tally)

    def check(self, request: Request) -> None:
        """Decide a request, and charge it if it passes. Raises UnknownDomain."""
        try:
            charges, request.rules = self._match(request)
        except Denied:
            self.tally.events["denied"] += 1
            request.replier.reply(DENIAL)
            return
        except TooLarge as what:
            return self.refuse_too_large(request.replier, what)
        plan = charges[0]
        if not plan.limits:
            self.tally.unmatched += 1
            request.replier.reply(no_limit(request.rules))
            return
        if self._overrides.are_in_use:
            charges = self._overrides.apply(charges)
        if plan.has_slots or request.options:
            charges = _as_asked(request, charges)
        job = Job(charges, self._checks, request, request.timeout, request.abilities.lease_us)
        if plan.has_delays:
            job.max_delay_us = self._max_delay_us(request)
        if self._overrides.are_known or plan.kind is not _CHECK:
            self.tally.requests += 1
            self._backend.submit(job)
        else:  # A verdict might be wrong.
            job.fail("Redis has not been read yet")

    def refuse_too_large(self, replier: Replier, what: object) -> None:
        """Answer a request that is past a size limit. An error would let it through a gateway."""
        self.tally.events["too_large"] += 1
        response = Response(body=f"The rate-limit check has more than {what}.\n")
        replier.reply(refusal(Reason.TOO_LARGE, response))

    def _match(self, request: Request, may_deny: bool = True) -> Match:
        parts = request.parts
        if len(parts) > MAX_ENTRIES:
            raise TooLarge(f"{MAX_ENTRIES} attributes")
        if request.options and (limit := request.options.inline_limit):
            plan = plan_of((limit,))
            return (plan, [inline_subject(parts)], plan.costs(request.cost)), None
        domain = self._rules.current.domains.get(request.domain)
        if domain and (request.abilities.keeps_order or type(domain) is LimitList):
            return domain.match(parts, request.decode, request.cost, may_deny)
        return _without_rules(request)

    def _max_delay_us(self, request: Request) -> float:
        if request.abilities.can_wait:
            return request.options.max_delay_us if request.options else inf
        return (self._max_delay if request.timeout == inf else request.timeout * PATIENCE) * 1e6

    def responses(self, domain: bytes) -> frozenset[Response]:
        """Return what a domain's limits may answer, for a gateway that fetches that apart."""
        found = self._rules.current.domains.get(domain)
        return found.responses if isinstance(found, LimitList) else frozenset()

    def release(
        self, leases: Sequence[bytes], replier: Replier | None = None, timeout: float = inf
    ) -> bool:
        """Free the slots of some leases. The verdict says whether they were still held.

        If none of them is a lease id, this returns false, and there is no reply.
        """
        return self._on_leases(leases, RELEASE, replier, timeout)

    def renew(self, lease: bytes, replier: Replier, timeout: float) -> bool:
        """Make a lease last its full length from now. Otherwise this is as `release`."""
        return self._on_leases([lease], RENEW, replier, timeout)

    def _on_leases(
        self, leases: Sequence[bytes], action: int, replier: Replier | None, timeout: float
    ) -> bool:
        claims = [claim for lease in leases for claim in read_lease_id(lease)]
        if len(claims) > MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES} slots to release")
        if claims:
            self._follow_up(claim_charges(claims, action), replier, timeout)
        return bool(claims)

    def settle(self, request: Request, receipt: receipts.Receipt, cost: int) -> None:
        """Replace the cost of a receipt's request. The verdict says whether it was still unsettled.

        Raises UnknownDomain.
        """
        try:
            estimated = one_by_one(self._match(request, may_deny=False)[0])
        except TooLarge:  # The rules have changed since the check.
            estimated = []
        change = cost - request.cost
        action = FORCE if change > 0 else REFUND
        charges = by_column(
            (limit, subject, abs(change), action)
            for limit, subject, _, _ in estimated
            if limit.follows_cost
        )
        # An override or a reset may have moved a count since the check.
        counted = [
            (limit, subject, cost, action)
            for limit, subject, cost, action in one_by_one(self._overrides.apply(charges))
            if receipt.covers(limit, subject)
        ]
        charges = by_column([receipt.redeeming(), *counted])
        self._follow_up(charges, request.replier, request.timeout)

    def _follow_up(self, charges: Charges, replier: Replier | None, timeout: float) -> None:
        self.tally.requests += 1
        self._backend.submit(Job(charges, self._follow_ups if replier else None, replier, timeout))

    def inspect(self, buckets: list[Bucket], replier: Replier) -> None:
        """Look at some buckets for an operator. That spends nothing, and is in no metric."""
        charges = by_column((limit, subject, 0, TAKE) for limit, subject in buckets)
        self._backend.submit(Job(self._overrides.apply(charges), Inspections(), replier))


def _without_rules(request: Request) -> Match:
    """Raises UnknownDomain, unless the request may pass."""
    abilities, name = request.abilities, quoted(text_of(request.domain[:100]))
    if not abilities.needs_domain:
        notice(f"{abilities.name} asks for the domain {name}; no rules have it, so all pass")
        return NO_CHARGES, [NO_RULE] * len(request.parts)
    if abilities.keeps_order:
        raise UnknownDomain(printable(f"no rules have the domain {name}"))
    message = printable(f"no rule file with `limits` has the domain {name}")
    notice(message)  # A gateway does not show its user the error.
    raise UnknownDomain(message)


def _as_asked(request: Request, charges: Charges) -> Charges:
    """Return the charges of a request that only looks, cannot hold slots, or wants a receipt."""
    plan, subjects, costs = charges
    abilities, options = request.abilities, request.options or Options()
    if options.is_look:
        costs = [0] * len(costs)
    elif plan.has_slots and not abilities.can_release:
        taken = list(costs)
        costs = [
            0 if limit.algorithm is Algorithm.semaphore else cost
            for limit, cost in zip(plan.limits, taken, strict=True)
        ]
        if abilities.name and costs != taken:
            notice(
                f"{abilities.name} met a concurrency limit; it looks at the limit, "
                "but takes no slot"
            )
    if options.restated is None or not any(limit.follows_cost for limit in plan.limits):
        return plan, subjects, costs
    options.stub = receipts.new_stub(options.restated)
    return by_column([*one_by_one((plan, subjects, costs)), receipts.issuing(options.stub)])
