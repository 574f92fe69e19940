"""Turns what the engine hears from Redis into the answers of the limiter."""

import asyncio
from functools import partial
from time import monotonic
from typing import Final

from ratekeeper_server.charges import OVER, UNJUDGED, Kind, Outcome
from ratekeeper_server.engine import Backend, Job, Standing
from ratekeeper_server.engine.fallback import take_over
from ratekeeper_server.engine.job import release_claims
from ratekeeper_server.limiter import receipts, tickets
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.limiter.request import Options, Replier, Request
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.limiter.verdict import (
    BY_POLICY,
    Verdict,
    by_blocks,
    sum_up,
    with_end_of_block,
)
from ratekeeper_server.model import OnFailure
from ratekeeper_server.standby import Standby
from ratekeeper_server.store.leases import lease_id, lease_ms

_SHARED_ONLY: Final = Standing.SHARED_ONLY  # Reading an enum's member is slow.
_EVENTS: Final = {
    Standing.OVERFLOW: "overflowed",
    Standing.LOCAL: "local",
    Standing.UNJUDGED: "local",
}


class Checks:
    """Answers checks. A job's context is its request."""

    def __init__(
        self, tally: Tally, backend: Backend, overrides: OverrideTable, standby: Standby | None
    ) -> None:
        self._standby = standby
        self._overrides = overrides
        self._tally = tally
        self._backend = backend

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        request: Request = job.context
        self._tally.record(job.charges, outcomes)
        verdict = sum_up(job.charges, outcomes, request.rules)
        if job.standing > _SHARED_ONLY:
            verdict.degraded = True
            self._tally.events.update(("degraded", _EVENTS[job.standing]))
        elif not verdict.allowed and self._standby:
            self._standby.note_refusal(job.charges, outcomes)
        if (
            job.claims or request.options or verdict.delay_us or job.charges[0].reporting
        ) and verdict.allowed:
            self._grant(job, verdict, outcomes)
        else:
            request.replier.reply(verdict)

    def _grant(self, job: Job, verdict: Verdict, outcomes: list[Outcome]) -> None:
        """Answer a request that may get a lease, a receipt or a ticket, or have to wait."""
        request: Request = job.context
        if job.claims:
            verdict.lease, verdict.lease_ms = lease_id(job.claims), lease_ms(job.claims)
        if request.options and request.options.stub and not outcomes[-1][0] & UNJUDGED:
            verdict.receipt = receipts.write(request.options.stub, job.charges, outcomes)
        if job.charges[0].reporting and request.abilities.can_report:
            verdict.ticket = self._ticket(job, outcomes)
        if verdict.delay_us and not request.abilities.can_wait:
            delay = min(verdict.delay_us / 1e6, job.deadline - monotonic())
            asyncio.get_running_loop().call_later(delay, self._send, job, verdict)
        else:
            self._send(job, verdict)

    def _ticket(self, job: Job, outcomes: list[Outcome]) -> str:
        request: Request = job.context
        options = request.options or Options()
        plan, subjects, taken = job.charges
        items = []
        for at in () if options.is_look else plan.reporting:
            limit, subject = plan.limits[at], subjects[at]
            if limit.override == "exempt" or outcomes[at][0] & (OVER | UNJUDGED):
                # Nothing is counted.
                continue
            cost = limit.price(request.cost, options.costs) if limit.count_on else taken[at]
            is_open = bool(limit.counts) and limit.counts not in options.costs
            if options.stub and receipts.is_settled(limit, request.cost, options.costs):
                cost, is_open = 0, False  # Only the settlement may change this cost.
            if not (is_open or limit.count_on or limit.refund_on or limit.reset_on):
                continue  # No report could change this count, so none is asked for.
            hashed = self._overrides.hashed(limit, subject)
            may_clear = tickets.may_clear(limit, plan.limits)
            items.append(tickets.Item(limit, hashed, cost, job.time_of(at), is_open, may_clear))
        return tickets.write(items) if items else ""

    def _send(self, job: Job, verdict: Verdict) -> None:
        """Reply, and free the slots of a lease that nobody learns of."""
        replier: Replier = job.context.replier
        if not replier.reply(verdict):
            release_claims(self._backend, job.claims)
        elif job.claims:
            replier.if_unheard(partial(release_claims, self._backend, job.claims))

    def failed(self, job: Job, reason: str) -> None:
        request: Request = job.context
        plan, _, _ = job.charges
        if plan.kind is Kind.CHECK and (outcomes := by_blocks(plan)):
            job.standing = Standing.LOCAL
            return self.decided(job, outcomes)
        if take_over(self._backend, job, self, reason):
            return
        is_unjudged = job.standing is _SHARED_ONLY or (
            plan.local and job.standing is not Standing.LOCAL
        )
        policy = max(plan.on_failure, OnFailure.error if is_unjudged else OnFailure.allow)
        if verdict := BY_POLICY.get(policy):
            self._tally.events.update(("degraded", "let_in" if verdict.allowed else "shut_out"))
            request.replier.reply(verdict)
        else:
            self._tally.events["unavailable"] += 1
            request.replier.fail(reason)


class Inspections:
    """Answers operators' looks at buckets. A job's context is its replier."""

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        outcomes = list(map(with_end_of_block, job.charges[0].limits, outcomes, strict=True))
        verdict = Verdict(charges=job.charges, outcomes=outcomes)
        verdict.degraded = job.standing > _SHARED_ONLY
        job.context.reply(verdict)

    def failed(self, job: Job, reason: str) -> None:
        job.context.fail(reason)
