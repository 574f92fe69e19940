"""Requests that need several script calls, since on Redis Cluster one call sees one hash tag.

Such a request takes from each, and gives back if any refuses. For that moment others may be
refused too readily, but none is ever admitted too readily.
"""

from dataclasses import replace
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING, Final

from ratekeeper_server.decision import by_policy
from ratekeeper_server.engine.job import Chore, Job
from ratekeeper_server.engine.tally import Tally
from ratekeeper_server.model import OVER, REDEEM, REFUSED, TAKE, Algorithm, Charge, Limit, Outcome

if TYPE_CHECKING:
    from ratekeeper_server.engine.cluster import Cluster

# Added to a part, this has it judged as part of a refused request.
_REFUSAL: Final[Charge] = Limit(counter=b"", algorithm=Algorithm.receipt, size=0), b"", 1, TAKE
_RECEIPT: Final = Algorithm.receipt
_NOTHING: Final = 0, 0, 0, 0


def has_receipt(charges: list[Charge]) -> bool:
    return charges[0][3] == REDEEM or charges[-1][0].algorithm is _RECEIPT


@lru_cache(maxsize=4096)
def _reporting(quota: Limit) -> Limit:
    """Whether a quota refuses depends on the other parts, so each only reports on it."""
    return replace(quota, quota=False, shadow=True)


class _Part(Job):
    __slots__ = ("lease_us", "outcomes", "planned", "tag", "took", "whole")

    is_part = True

    def __init__(self, whole: "Whole", tag: int) -> None:
        self.whole, self.tag = whole, tag
        self.lease_us, self.max_delay_us = whole.job.lease_us, getattr(whole.job, "max_delay_us", 0)
        self.planned: dict[int, Charge] = {}  # by position in the request
        self.outcomes: list[Outcome] = []
        self.took = False

    def decided(self, outcomes: list[Outcome]) -> bool:
        self.outcomes, self.took = outcomes, not outcomes[0][0] & REFUSED
        self.whole.is_refused |= not self.took
        self.whole.part_ended()
        return True

    def give_up(self, reason: str, tally: Tally) -> None:
        self.whole.failure = reason
        self.whole.part_ended()


class Whole:
    def __init__(self, cluster: "Cluster", job: Job, homes: list[tuple[int, bytes]]) -> None:
        self._cluster, self.job = cluster, job
        self.is_refused = False
        self.failure = ""
        self._awaited = 0
        parts: dict[tuple[int, bytes], _Part] = {}
        banning = {}
        for position, charge in enumerate(job.charges):
            limit, home = charge[0], homes[position]
            if limit.algorithm is not _RECEIPT:
                part = parts[home] = parts.get(home) or _Part(self, home[0])
                part.planned[position] = (_reporting(limit), *charge[1:]) if limit.quota else charge
                if limit.block_us:
                    banning[home] = [part]
        self._parts = list(parts.values())
        if has_receipt(job.charges):
            self._copy_receipt()
        # What is taken only for a moment must not get someone else banned. So those limits
        # come last, when the rest is known.
        others = [part for home, part in parts.items() if home not in banning]
        self._steps = [others] * bool(others) + list(banning.values())

    def _copy_receipt(self) -> None:
        """Each part gets its own, so that it is settled once and by its own shard's clock."""
        charges = self.job.charges
        position = 0 if charges[0][3] == REDEEM else len(charges) - 1
        for part in self._parts:
            if any(limit.follows_cost for limit, _, _, _ in part.planned.values()):
                own = self._cluster.script.moved_to(charges[position], part.tag)
                part.planned = dict(sorted({**part.planned, position: own}.items()))

    def advance(self) -> None:
        step, is_refused = self._steps.pop(0), self.is_refused
        timeout = self.job.timeout_left()
        self._awaited = len(step)
        for part in step:
            charges = list(part.planned.values())
            if is_refused and charges[0][3] == TAKE:
                charges.append(self._cluster.script.moved_to(_REFUSAL, part.tag))
            self._cluster.submit_to(part.tag, part, charges, timeout)

    def part_ended(self) -> None:
        self._awaited -= 1
        if not self._awaited:
            self.advance() if self._steps else self._conclude()

    def _conclude(self) -> None:
        job, parts = self.job, self._parts
        self._parts = []  # they refer back to us, and the collector seldom runs
        results: dict[int, Outcome] = {}
        for part in parts:
            for position, outcome in zip(part.planned, part.outcomes, strict=False):
                results[position] = min(outcome, results.get(position, outcome))
        outcomes = [results.get(position, _NOTHING) for position in range(len(job.charges))]
        quotas = [
            outcomes[position][0] & OVER and not charge[0].shadow
            for position, charge in enumerate(job.charges)
            if charge[0].quota
        ]
        took = [part for part in parts if part.took]
        # A refusal stands, whatever a silent shard would have said.
        if self.is_refused or (quotas and all(quotas)):
            for part in took:
                self._undo(part, outcomes)
            outcomes = [(each[0] | REFUSED, *each[1:]) for each in outcomes]
        elif self.failure:
            policy = by_policy(job.charges)
            for part in took:
                if policy and not policy.allowed:
                    self._undo(part, outcomes)
                else:
                    self._cluster.give_back(part)
            return job.give_up(self.failure, self._cluster.tally)
        else:
            job.holds = [hold for part in parts if part.holds for hold in part.holds] or None
        if job.is_part:
            job.decided_us = min((part.decided_us for part in took), default=0)
        else:
            self._cluster.tally.record(job.charges, outcomes)
        if not job.decided(outcomes):
            self._cluster.give_back(job)

    def _undo(self, part: _Part, outcomes: list[Outcome]) -> None:
        self._cluster.give_back(part)
        undoing: list[Charge] = []
        for position, (limit, subject, cost, action) in part.planned.items():
            flags, left, _, reset_us = outcomes[position]
            if action != TAKE or flags & OVER:
                continue
            is_kept = limit.count_denied or not cost
            outcomes[position] = flags, left if is_kept else left + cost, 0, reset_us
            if limit.algorithm is _RECEIPT:
                undoing.append((limit, subject, 0, REDEEM))
            elif not is_kept and limit.algorithm is not Algorithm.semaphore:
                undoing.append((limit, subject, cost, -part.decided_us))
        if undoing:
            self._cluster.submit_to(part.tag, Chore(), undoing, inf)
