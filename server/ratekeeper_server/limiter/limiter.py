"""The one way from a request to its verdict."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from math import inf
from typing import Final, cast

from ratekeeper_server.charges import (
    NO_CHARGES,
    PAUSE,
    TAKE,
    Charges,
    Kind,
    by_column,
    one_by_one,
    plan_of,
)
from ratekeeper_server.engine import PATIENCE, Backend, Job, Standing
from ratekeeper_server.limiter import combining, receipts
from ratekeeper_server.limiter.follow_ups import FollowUps
from ratekeeper_server.limiter.listeners import Checks, Inspections
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.limiter.receipts import Receipt
from ratekeeper_server.limiter.request import Options, Replier, Request
from ratekeeper_server.limiter.sightings import Sightings
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.limiter.tickets import MAX_ITEMS
from ratekeeper_server.limiter.verdict import (
    DENIAL,
    Reason,
    no_limit,
    refusal,
)
from ratekeeper_server.model import (
    MAX_CHARGES,
    MAX_ENTRIES,
    NO_COSTS,
    Algorithm,
    Costs,
    Limit,
    OnFailure,
    Response,
)
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.inline import inline_subject, use_of
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import (
    NO_ACCOUNTS,
    NO_RULE,
    Accounts,
    Bucket,
    Denied,
    Match,
    Reads,
    TooLarge,
)
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.standby import Standby
from ratekeeper_server.text import printable, quoted, text_of

_NOT_READ: Final = "Redis has not been read yet"
_CHECK: Final = Kind.CHECK  # Reading an enum's member is slow.


class UnknownDomain(Exception):
    """The caller's set-up names a domain that it cannot use. That must not turn limits off."""


class Limiter:
    """Applies the rules, the overrides and the failure policy, and issues leases and receipts."""

    def __init__(
        self,
        rules: LiveRules,
        overrides: OverrideTable,
        backend: Backend,
        max_delay: float,
        accounts: Accounts = NO_ACCOUNTS,
        standby: Standby | None = None,
    ) -> None:
        """A request without a timeout is delayed for `max_delay` seconds at most."""
        self.tally = Tally()
        self.sightings = Sightings()
        self._rules = rules
        self._overrides = overrides
        self._backend = backend
        self._max_delay = max_delay
        self._checks = Checks(self.tally, backend, overrides, standby)
        self.accounts = accounts
        self.follow_ups = FollowUps(rules, overrides, backend, self.tally)

    def check(self, request: Request) -> None:
        """Decide a request, and charge it if it passes. Raises UnknownDomain."""
        if self.match(request):
            self.charge(request)

    def match(self, request: Request) -> Request | None:
        """Do the first half of `check`: find the request's charges, or else answer it.

        This returns the request if it is still to be charged. Raises UnknownDomain.
        """
        try:
            request.charges, request.rules = self._match(request)
            if request.options and (request.options.costs or request.options.earlier):
                request.charges = self._priced(request, request.options, request.charges)
            request.parts = ()  # The next request can then reuse memory that is still in the cache.
            return request
        except Denied as denied:
            self.tally.record_denial(request.domain, denied.address)
            request.replier.reply(DENIAL)
        except TooLarge as what:
            self.refuse_too_large(request.replier, what)
        return None

    def charge(self, request: Request) -> None:
        """Do the second half of `check`, in the same turn of the loop as the first."""
        charges = request.charges
        plan = charges[0]
        if plan.reporting:
            if len(plan.reporting) > MAX_ITEMS:
                return self.refuse_too_large(
                    request.replier, f"{MAX_ITEMS} limits that go by the response"
                )
            if not request.abilities.can_report and request.abilities.name:
                _warn_of_no_reports(request, plan.limits[plan.reporting[0]])
        elif not plan.limits:
            return self._pass_unmatched(request)
        if self._overrides.are_in_use:
            charges = self._overrides.apply(charges)
        if plan.has_slots or request.options:
            charges = _as_asked(request, charges)
        job = Job(charges, self._checks, request, request.timeout, request.abilities.lease_us)
        if request.options and request.options.is_strict:
            job.standing = Standing.SHARED_ONLY
        if plan.has_delays:
            job.max_delay_us = self._max_delay_us(request)
        if self._overrides.are_known or plan.kind is not _CHECK:
            self.tally.requests += 1
            self._backend.submit(job)
        else:  # A verdict might be wrong.
            job.charges = _without_accounts(charges)
            job.fail(_NOT_READ)

    def _priced(self, request: Request, options: Options, charges: Charges) -> Charges:
        """Return the charges at the request's named costs, less what its earlier checks took."""
        self.follow_ups.check_cost_names(request.domain, options.costs)
        charges = _with_named_costs(request, charges)
        if not options.earlier:
            return charges
        taken = [_with_named_costs(each, self._match(each, False)[0]) for each in options.earlier]
        return combining.beyond(charges, taken, options.restated is not None)

    def _pass_unmatched(self, request: Request) -> None:
        if self._rules.current.is_awaited:
            self.tally.events["unavailable"] += 1
            return request.replier.fail("the control plane has sent no rules yet")
        domain = self._rules.current.domains.get(request.domain)
        if not self._overrides.are_known and isinstance(domain, LimitList) and domain.accounts:
            # The request's account might have brought it any limit, so all of them set the policy.
            charges = plan_of(tuple(domain.limits)), (), ()
            job = Job(charges, self._checks, request)
            job.standing = Standing.LOCAL  # The standby has no bucket to judge.
            return job.fail(_NOT_READ)
        self.tally.unmatched += 1
        request.replier.reply(no_limit(request.rules))

    def refuse_too_large(self, replier: Replier, what: object) -> None:
        """Answer a request that is past a size limit. An error would let it through a gateway."""
        self.tally.events["too_large"] += 1
        response = Response(body=f"The rate-limit check has more than {what}.\n")
        replier.reply(refusal(Reason.TOO_LARGE, response))

    def _match(self, request: Request, may_deny: bool = True) -> Match:
        parts = request.parts
        if len(parts) > MAX_ENTRIES:
            raise TooLarge(f"{MAX_ENTRIES} attributes")
        if request.options and (request.options.inline_limit or request.options.together):
            return self._match_inline(request, request.options, may_deny), None
        domain = self._rules.current.domains.get(request.domain)
        if domain and (request.abilities.keeps_order or type(domain) is LimitList):
            return domain.match(parts, request.decode, request.cost, may_deny, self.accounts)
        if self._rules.current.is_awaited:
            return NO_CHARGES, None
        return _without_rules(request, self._rules.current.domain_hint(request.domain))

    def _match_inline(self, request: Request, options: Options, may_deny: bool) -> Charges:
        """Match a request that brings limits of its own, in place of the rules or beside them."""
        if options.inline_limit:
            first = self._inline_charges(options.inline_limit, request.parts, request.cost)
        else:
            plain = Request(
                request.abilities,
                request.replier,
                request.domain,
                request.parts,
                None,
                request.cost,
            )
            first, _ = self._match(plain, may_deny)
        if not options.together:
            return first
        others = [self._inline_charges(*each, request.cost) for each in options.together]
        charges = combining.joined([first, *others])
        if len(charges[1]) >= MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES - 1} limits that apply")
        return charges

    def _inline_charges(self, limit: Limit, pairs: Sequence[Hashable], cost: int) -> Charges:
        if len(pairs) > MAX_ENTRIES:
            raise TooLarge(f"{MAX_ENTRIES} attributes")
        use = use_of(limit, pairs)
        self.sightings.note(use)
        plan = plan_of((use.limit,))
        return plan, [inline_subject(pairs)], plan.costs(cost)

    def reads(self, domain: bytes) -> Reads | None:
        """Return the attributes that a domain's rules read, if it has any rules."""
        found = self._rules.current.domains.get(domain)
        return found.reads if found else None

    def _max_delay_us(self, request: Request) -> float:
        if request.abilities.can_wait:
            return request.options.max_delay_us if request.options else inf
        return (self._max_delay if request.timeout == inf else request.timeout * PATIENCE) * 1e6

    def responses(self, domain: bytes) -> frozenset[Response]:
        """Return what a domain's limits may answer, for a gateway that fetches that apart."""
        found = self._rules.current.domains.get(domain)
        return found.responses if isinstance(found, LimitList) else frozenset()

    def settle(self, request: Request, receipt: Receipt, cost: int | None, costs: Costs) -> None:
        """As `FollowUps.settle`, for the request in a receipt. Raises UnknownDomain."""
        try:
            estimated, _ = self._match(request, may_deny=False)
        except TooLarge:  # The rules have changed since the check.
            estimated = NO_CHARGES
        self.follow_ups.settle(request, estimated, receipt, cost, costs)

    def pause(self, request: Request, duration_ms: int) -> bool:
        """Pause the limits that a request meets. If none can be, return false without a reply.

        Raises UnknownDomain or TooLarge.
        """
        charges, _ = self._match(request, may_deny=False)
        pauses = [
            (self._overrides.since_reset(limit), subject, duration_ms, PAUSE)
            for limit, subject, _, _ in one_by_one(charges)
            if limit.pausable
        ]
        if pauses:
            self.follow_ups.submit(by_column(pauses), request.replier, request.timeout)
        return bool(pauses)

    def usage(self, request: Request) -> None:
        """Inspect a caller's own buckets, and the shared ones that its attributes meet.

        Raises UnknownDomain or TooLarge.
        """
        (plan, subjects, _), _ = self._match(request, may_deny=False)
        buckets = [each for each in zip(plan.limits, subjects, strict=True) if not each[0].per]
        domain = self._rules.current.domains.get(request.domain)
        if isinstance(domain, LimitList) and not (request.options and request.options.inline_limit):
            owned = domain.owned_by(cast(list[Pair], request.parts), None, self.accounts)
            buckets[:0] = islice(owned, MAX_CHARGES + 1)
        if len(buckets) > MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES} limits")
        self.inspect(buckets, request.replier, request.timeout)

    def inspect(self, buckets: list[Bucket], replier: Replier, timeout: float = inf) -> None:
        """Look at some buckets. That changes nothing in Redis, and is in no metric."""
        if not buckets:
            replier.reply(no_limit())
            return
        charges = by_column((limit, subject, 0, TAKE) for limit, subject in buckets)
        plan, subjects, costs = self._overrides.apply(charges)
        plan = plan_of(tuple(map(_read_only, plan.limits)))
        self._backend.submit(Job((plan, subjects, costs), Inspections(), replier, timeout))

    def try_out(self, charges: Charges, replier: Replier, timeout: float) -> None:
        """Send a trial the way of a check, but with no failure policy and outside the tally."""
        if self._overrides.are_known:
            self._backend.submit(Job(charges, Inspections(), replier, timeout))
        else:
            replier.fail(_NOT_READ)


@lru_cache(maxsize=4096)
def _read_only(limit: Limit) -> Limit:
    return replace(limit, read_only=True, beneath=tuple(map(_read_only, limit.beneath)))


def _with_named_costs(request: Request, charges: Charges) -> Charges:
    plan, subjects, _ = charges
    named = request.options.costs if request.options else NO_COSTS
    return (plan, subjects, plan.costs(request.cost, named)) if named else charges


def _without_accounts(charges: Charges) -> Charges:
    """Let a request pass the `local` limits that would take every customer for an unknown one."""
    plan, subjects, costs = charges
    return plan_of(tuple(map(_open_without_accounts, plan.limits)), plan.actions), subjects, costs


@lru_cache(maxsize=4096)
def _open_without_accounts(limit: Limit) -> Limit:
    is_blind = limit.reads_accounts and limit.on_failure is OnFailure.local
    return replace(limit, on_failure=OnFailure.allow) if is_blind else limit


def _without_rules(request: Request, hint: str) -> Match:
    """Raises UnknownDomain, unless the request may pass."""
    abilities, name = request.abilities, quoted(text_of(request.domain[:100]))
    if not abilities.needs_domain:
        notice(f"{abilities.name} asks for the domain {name}; no rules have it, so all pass{hint}")
        return NO_CHARGES, [NO_RULE] * len(request.parts)
    if abilities.keeps_order:
        raise UnknownDomain(printable(f"no rules have the domain {name}"))
    message = printable(f"no rule file with `limits` has the domain {name}")
    notice(message + hint)  # A gateway does not show its user the error.
    raise UnknownDomain(message)


def _warn_of_no_reports(request: Request, limit: Limit) -> None:
    notice(
        f"{request.abilities.name} met {limit.domain}/{limit.label}, which goes by the response; "
        "its `count_on`, `refund_on`, `reset_on` or `counts` does nothing there"
    )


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
