"""What comes after a check: its lease's renewal and release, its settlement and its report."""

from collections.abc import Sequence
from math import inf

from ratekeeper_server.charges import (
    FORCE,
    NO_CHARGES,
    OVER,
    REFUND,
    RELEASE,
    RENEW,
    Charge,
    Charges,
    Outcome,
    by_column,
    by_hash,
    one_by_one,
)
from ratekeeper_server.engine import Backend, Job
from ratekeeper_server.engine.job import submit_claims
from ratekeeper_server.limiter import tickets
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.limiter.receipts import Receipt, is_settled
from ratekeeper_server.limiter.request import Replier, Request
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.limiter.verdict import Verdict
from ratekeeper_server.model import MAX_CHARGES, NO_COSTS, Costs
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.store.leases import read_lease_id
from ratekeeper_server.text import quoted, text_of


class FollowUps:
    """Makes the later charges of requests that passed.

    Each verdict says whether the lease, receipt or ticket was still unspent. A method that returns
    false has been given none, and there is then no reply.
    """

    def __init__(
        self, rules: LiveRules, overrides: OverrideTable, backend: Backend, tally: Tally
    ) -> None:
        self._rules = rules
        self._overrides = overrides
        self._backend = backend
        self._tally = tally

    def renew(self, lease: bytes, replier: Replier, timeout: float) -> bool:
        """Make a lease last its full length from now."""
        return self._on_leases([lease], RENEW, replier, timeout)

    def release(
        self, leases: Sequence[bytes], replier: Replier | None = None, timeout: float = inf
    ) -> bool:
        """Free the slots of some leases. Raises TooLarge."""
        return self._on_leases(leases, RELEASE, replier, timeout)

    def finish(
        self,
        tokens: Sequence[bytes],
        status: bytes = b"",
        costs: Costs = NO_COSTS,
        replier: Replier | None = None,
        timeout: float = inf,
    ) -> bool:
        """End a gateway's request, given the `Verdict.token` that it got. Raises TooLarge.

        The status, which is text, and the costs are the response's. The replier hears of the
        report if there is one, so that a gateway can wait until that counts.
        """
        parts = list(map(tickets.split_token, tokens))
        leases = [lease for lease, _ in parts]
        reported = [ticket for _, ticket in parts if ticket]
        if not reported:
            return self.release(leases, replier, timeout)
        self.release(leases)
        code = _status(status)
        for ticket in reported[1:]:
            self.report(ticket, code, costs)
        return self.report(reported[0], code, costs, replier, timeout)

    def _on_leases(
        self, leases: Sequence[bytes], action: int, replier: Replier | None, timeout: float
    ) -> bool:
        claims = [claim for lease in leases for claim in read_lease_id(lease)]
        if len(claims) > MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES} slots to release")
        if claims:
            self._tally.requests += 1
            submit_claims(self._backend, claims, action, Job(NO_CHARGES, self, replier, timeout))
        return bool(claims)

    def report(
        self,
        ticket: bytes,
        status: int,
        costs: Costs,
        replier: Replier | None = None,
        timeout: float = inf,
    ) -> bool:
        """Charge, refund or clear as a response calls for. A status of 0 is unknown."""
        try:
            once, items = tickets.read(ticket, self._rules.current.limit_at)
        except ValueError:
            return False
        if items:
            self.check_cost_names(items[0].limit.domain.encode(), costs)
        charges, times = [once], [0]
        for limit, subject, cost, taken_us, is_open, may_clear in items:
            if change := tickets.by_response(limit, cost, is_open, may_clear, status, costs):
                charges.append((by_hash(limit), subject, *change))
                times.append(taken_us)
        if len(charges) > 1:
            self.submit(self._overrides.apply(by_column(charges)), replier, timeout, times)
        elif replier:
            replier.reply(Verdict())
        return True

    def settle(
        self, request: Request, estimated: Charges, receipt: Receipt, cost: int | None, costs: Costs
    ) -> None:
        """Replace a request's costs by the true ones. An estimate that is not replaced stands."""
        self.check_cost_names(request.domain, costs)
        before = request.options.costs if request.options else NO_COSTS
        after = {name: each for name, each in before.items() if name or cost is None} | dict(costs)
        changes: list[Charge] = []
        for limit, subject, _, _ in one_by_one(estimated):
            if is_settled(limit, request.cost, before):
                change = limit.price(request.cost if cost is None else cost, after)
                change -= limit.price(request.cost, before)
                changes.append((limit, subject, abs(change), FORCE if change > 0 else REFUND))
        # An override or a reset may have moved a count since the check.
        counted = [
            (limit, subject, change, action)
            for limit, subject, change, action in one_by_one(
                self._overrides.apply(by_column(changes))
            )
            if receipt.covers(limit, subject)
        ]
        self.submit(by_column([receipt.redeeming(), *counted]), request.replier, request.timeout)

    def check_cost_names(self, domain: bytes, costs: Costs) -> None:
        """Tell the operator of any cost that would be lost, as a misspelt one would."""
        rules = self._rules.current.domains.get(domain)
        for name in costs:
            if name and rules and name not in rules.cost_names:
                notice(
                    f"callers of {quoted(text_of(domain))} state the cost {quoted(name)}, but no "
                    "limit there `counts` it"
                )

    def submit(
        self, charges: Charges, replier: Replier | None, timeout: float, times: Sequence[int] = ()
    ) -> None:
        """Make some charges that are no check. An UNDO's cost was taken at one of the times."""
        job = Job(charges, self, replier, timeout)
        job.taken_us = times
        self._tally.requests += 1
        self._backend.submit(job)

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        results = zip(job.charges[0].limits, outcomes, strict=True)
        verdict = Verdict()
        verdict.allowed = not any(each[0] & OVER and not limit.shadow for limit, each in results)
        if verdict.allowed:
            self._tally.record(job.charges, outcomes)
        if job.context:
            job.context.reply(verdict)

    def failed(self, job: Job, reason: str) -> None:
        self._tally.events["unavailable"] += 1
        if job.context:
            job.context.fail(reason)


def _status(text: bytes) -> int:
    if not text:
        notice(
            "a gateway ends requests without their status, so `count_on`, `refund_on`, `reset_on` "
            "and `counts` do nothing; copy its example's configuration again"
        )
    return int(text) if text.isdigit() and len(text) == 3 else 0
