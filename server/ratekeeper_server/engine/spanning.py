"""Requests on Redis Cluster, where one script call sees only one hash tag.

A request that spans tags takes from each, and gives back if any refuses. For that moment others
may be refused too readily, but none is ever admitted too readily.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Final

from ratekeeper_server.engine.job import PATIENCE, Job
from ratekeeper_server.engine.lane import Lane
from ratekeeper_server.model import OVER, REDEEM, REFUSED, TAKE, Algorithm, Charge, Limit, Outcome
from ratekeeper_server.store.script import Script

# Added to a part, this has it judged as part of a refused request.
_REFUSAL: Final[Charge] = Limit(counter=b"", algorithm=Algorithm.receipt, size=0), b"", 1, TAKE
_RECEIPT: Final = Algorithm.receipt


@lru_cache(maxsize=4096)
def _reporting(quota: Limit) -> Limit:
    """Whether a quota refuses depends on the other parts, so each only reports on it."""
    return replace(quota, quota=False, shadow=True)


class Router:
    def __init__(self, script: Script, lanes: list[Lane], give_back: Callable[[Job], None]) -> None:
        self.script, self.lanes, self.give_back = script, lanes, give_back

    def submit(self, job: Job, charges: list[Charge], timeout: float) -> None:
        tags = [self.script.tag(charge) for charge in charges]
        has_receipt = charges[0][3] == REDEEM or charges[-1][0].algorithm is _RECEIPT
        if len(tags) == 1 or (len(set(tags)) == 1 and not has_receipt):
            self.lanes[tags[0]].submit(job, charges, timeout)
        else:
            job.charges, job.holds, job.deadline = charges, None, monotonic() + timeout * PATIENCE
            _Whole(self, job, tags).advance()


class _Part(Job):
    def __init__(self, whole: "_Whole", tag: int) -> None:
        self.whole, self.tag = whole, tag
        self.lease_us, self.max_delay_us = whole.job.lease_us, getattr(whole.job, "max_delay_us", 0)
        self.planned: dict[int, Charge] = {}  # by position in the request
        self.outcomes: list[Outcome] = []
        self.taken_us = 0

    def decided(self, outcomes: list[Outcome]) -> bool:
        self.outcomes, self.taken_us = outcomes, self.whole.router.lanes[self.tag].decided_at_us
        return self.whole.part_decided()

    def failed(self, reason: str) -> None:
        self.whole.part_failed(reason)

    @property
    def took(self) -> bool:
        return bool(self.outcomes) and not self.outcomes[0][0] & REFUSED


class _Whole:
    def __init__(self, router: Router, job: Job, tags: list[int]) -> None:
        self.router, self.job = router, job
        self._has_failed = False
        self._awaited = 0
        parts: dict[int, _Part] = {}
        for position, (tag, charge) in enumerate(zip(tags, job.charges, strict=True)):
            limit = charge[0]
            if limit.algorithm is not _RECEIPT:
                part = parts[tag] = parts.get(tag) or _Part(self, tag)
                part.planned[position] = (_reporting(limit), *charge[1:]) if limit.quota else charge
        self._parts = list(parts.values())
        for position, charge in enumerate(job.charges):
            if charge[0].algorithm is _RECEIPT:
                # Each part gets its own, so that it is settled once and by its own shard's clock.
                for part in self._parts:
                    if any(limit.follows_cost for limit, _, _, _ in part.planned.values()):
                        own = router.script.moved_to(charge, part.tag)
                        part.planned = dict(sorted({**part.planned, position: own}.items()))
        # What is taken only for a moment must not get someone else banned. So those limits
        # come last, when the rest is known.
        banning = [p for p in self._parts if any(c[0].block_us for c in p.planned.values())]
        others = [part for part in self._parts if part not in banning]
        self._steps = [others] * bool(others) + [[part] for part in banning]

    def advance(self) -> None:
        step = self._steps.pop(0)
        is_refused = any(part.outcomes and not part.took for part in self._parts)
        timeout = (self.job.deadline - monotonic()) / PATIENCE
        self._awaited = len(step)
        for part in step:
            charges = list(part.planned.values())
            if is_refused and charges[0][3] == TAKE:
                charges.append(self.router.script.moved_to(_REFUSAL, part.tag))
            self.router.lanes[part.tag].submit(part, charges, timeout)

    def part_failed(self, reason: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self.job.failed(reason)
            for part in self._parts:
                if part.took:
                    self.router.give_back(part)
            for step in self._steps:  # late charges are owed whatever happens
                if step[0].planned[min(step[0].planned)][3] != TAKE:
                    self.router.lanes[step[0].tag].submit(
                        Job(), list(step[0].planned.values()), inf
                    )

    def part_decided(self) -> bool:
        if self._has_failed:
            return False
        self._awaited -= 1
        if not self._awaited:
            self.advance() if self._steps else self._conclude()
        return True

    def _conclude(self) -> None:
        job = self.job
        results: dict[int, Outcome] = {}
        for part in self._parts:
            for position, outcome in zip(part.planned, part.outcomes, strict=False):
                results[position] = min(outcome, results.get(position, outcome))
        outcomes = [results.get(position, (0, 0, 0, 0)) for position in range(len(job.charges))]
        quotas = [
            o[0] & OVER and not c[0].shadow
            for c, o in zip(job.charges, outcomes, strict=True)
            if c[0].quota
        ]
        is_refused = not all(part.took for part in self._parts) or bool(quotas and all(quotas))
        if is_refused:
            for part in self._parts:
                if part.took:
                    self._undo(part, outcomes)
            outcomes = [(each[0] | REFUSED, *each[1:]) for each in outcomes]
        else:
            job.holds = [hold for part in self._parts for hold in part.holds or ()] or None
        if not job.decided(outcomes):
            self.router.give_back(job)

    def _undo(self, part: _Part, outcomes: list[Outcome]) -> None:
        self.router.give_back(part)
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
                undoing.append((limit, subject, cost, -part.taken_us))
        if undoing:
            self.router.lanes[part.tag].submit(Job(), undoing, inf)
