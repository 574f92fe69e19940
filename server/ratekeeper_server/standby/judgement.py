"""One request's check on the standby, and its result in the terms of the request's own limits."""

from collections.abc import Callable, Sequence

from ratekeeper_server.charges import (
    BANNED,
    NEVER,
    OVER,
    REFUSED,
    TAKE,
    Charge,
    Outcome,
    by_column,
)
from ratekeeper_server.engine import PATIENCE, Job
from ratekeeper_server.model import SECOND_US
from ratekeeper_server.standby.ledger import Ledger
from ratekeeper_server.standby.shares import (
    LONGEST_LEASE_US,
    is_added_later,
    refusal_of,
    share_of,
    unsent_of,
)


class Judgement:
    """Listens for the standby's outcomes for some of a job's charges."""

    def __init__(
        self,
        job: Job,
        digests: dict[int, bytes],
        ledger: Ledger | None,
        done: Callable[[Sequence[Outcome] | None], None],
    ) -> None:
        """`digests` has the charges to judge, by position. With a ledger, Redis is away."""
        self._job, self._digests, self._ledger, self._done = job, digests, ledger, done

    def standby_job(self, instances: int) -> Job:
        """Return the shares, and then any looks for earlier refusals, and the unsent amounts."""
        job = self._job
        plan, _, costs = job.charges
        own = [(plan.limits[at], digest, costs[at]) for at, digest in self._digests.items()]
        charges: list[Charge] = [
            (share_of(limit, instances), digest, cost, TAKE) for limit, digest, cost in own
        ]
        if self._ledger is not None:
            charges += [(refusal_of(limit), digest, 0, TAKE) for limit, digest, _ in own]
            charges += [
                (unsent_of(limit, instances), digest, cost, TAKE)
                for limit, digest, cost in own
                if cost and is_added_later(limit)
            ]
        lease_us = min(job.lease_us, LONGEST_LEASE_US)
        local = Job(by_column(charges), self, None, lease_us=lease_us)
        # Redis has had its share of the caller's timeout, and the standby gets most of the rest.
        timeout = (job.deadline - job.submitted) / PATIENCE
        local.deadline = max(job.deadline, local.submitted) + timeout * (1 - PATIENCE) * PATIENCE
        local.max_delay_us = job.max_delay_us
        return local

    def decided(self, local: Job, outcomes: list[Outcome]) -> None:
        job, count = self._job, len(self._digests)
        plan, _, costs = job.charges
        judged = []
        for own, (at, digest) in enumerate(self._digests.items()):
            limit, outcome = plan.limits[at], outcomes[own]
            if self._ledger is not None and outcomes[count + own][0] & OVER:
                wait_us = outcomes[count + own][2]
                outcome = OVER | REFUSED | (BANNED if limit.block_us else 0), 0, wait_us, wait_us, 0
            elif outcome[0] & NEVER and max(costs[at], 1) <= limit.size:
                # The cost is only above the share, so it can pass when Redis is back.
                outcome = outcome[0] & ~NEVER, outcome[1], SECOND_US, outcome[3], 0
            elif (
                self._ledger is not None and costs[at] and not outcome[0] and is_added_later(limit)
            ):
                self._ledger.add(limit, digest)
            elif limit.read_only:  # Whoever looks takes what is left from the whole limit's size.
                others = limit.size - local.charges[0].limits[own].size
                outcome = outcome[0], outcome[1] + others, *outcome[2:]
            judged.append(outcome)
        if local.claims and not outcomes[0][0] & REFUSED:
            job.claims = [*(job.claims or ()), *local.claims]
        if self._ledger is not None:
            job.decided_us = local.decided_us
        self._done(judged)

    def failed(self, local: Job, reason: str) -> None:
        self._done(None)
