"""Requests that need several script calls, since on Redis Cluster one call sees one hash tag.

Such a request takes from each tag, and gives back if any refuses. For that moment others may be
refused too readily, but none is ever admitted too readily, and none is banned (see lua/ban.lua).
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Final, Protocol

from ratekeeper_server.charges import (
    ABANDON,
    CONFIRM,
    NO_OUTCOME,
    ONCE,
    OVER,
    REDEEM,
    REFUSED,
    Charge,
    Outcome,
    Plan,
    as_refused,
    by_column,
    one_by_one,
)
from ratekeeper_server.engine.fallback import take_over
from ratekeeper_server.engine.giving_back import endings
from ratekeeper_server.engine.job import Backend, Job, Standing, release_claims
from ratekeeper_server.model import Algorithm, Limit, OnFailure
from ratekeeper_server.store.script import Script

type Home = tuple[int, bytes]
"""Charges with the same home can be in one script call. A home is a hash tag and, while that tag
migrates, a key."""

_RECEIPT: Final = Algorithm.receipt


class Shards(Backend, Protocol):
    """A cluster, as far as a cross-slot request needs it."""

    def submit_to(self, tag: int, job: Job) -> None:
        """Send a job to this hash tag's shard, without splitting it."""


def has_receipt(plan: Plan) -> bool:
    return plan.actions[0] in (REDEEM, ONCE) or plan.limits[-1].algorithm is _RECEIPT


@lru_cache(maxsize=4096)
def _in_a_part(limit: Limit) -> Limit:
    """Return the limit as a part meets it, before the other parts' answers are known."""
    if limit.quota:  # Whether a quota refuses depends on the other parts, so each only reports.
        limit = replace(limit, quota=False, shadow=True)
    return replace(limit, provisional=True) if limit.block_us else limit


@dataclass(slots=True)
class _Part:
    """The charges of a request that have one home."""

    tag: int
    charges: dict[int, Charge] = field(default_factory=dict)  # They are by place in the request.
    job: Job | None = None  # It is set if the part passed, and so took its costs.
    outcomes: list[Outcome] = field(default_factory=list)


class CrossSlotRequest:
    """Sends a job's parts to their shards, and gives its listener one result."""

    def __init__(self, shards: Shards, script: Script, job: Job, homes: list[Home]) -> None:
        self._shards, self._job = shards, job
        self._charges = one_by_one(job.charges)
        self._is_refused = False
        self._failure = ""
        self._standing = job.standing
        parts: dict[Home, _Part] = {}
        for position, (limit, subject, cost, action) in enumerate(self._charges):
            if limit.algorithm is not _RECEIPT:
                home = homes[position]
                part = parts[home] = parts.get(home) or _Part(home[0])
                if limit.quota or limit.block_us:
                    limit = _in_a_part(limit)
                part.charges[position] = limit, subject, cost, action
        self._parts = list(parts.values())
        self._awaited = len(parts)
        if has_receipt(job.charges[0]):
            self._copy_receipt(script)

    def _copy_receipt(self, script: Script) -> None:
        """Give each part its own, so that it is settled once and by its own shard's clock."""
        action = self._job.charges[0].actions[0]
        position = 0 if action in (REDEEM, ONCE) else len(self._charges) - 1
        for part in self._parts:
            if action == ONCE or any(
                limit.follows_cost for limit, _, _, _ in part.charges.values()
            ):
                own = script.moved_to(self._charges[position], part.tag)
                part.charges = dict(sorted({**part.charges, position: own}.items()))

    def start(self) -> None:
        request = self._job
        for part in self._parts:
            job = request.copy()
            job.charges, job.listener, job.context = by_column(part.charges.values()), self, part
            job.standing = request.standing
            if request.taken_us:
                job.taken_us = [request.taken_us[position] for position in part.charges]
            self._shards.submit_to(part.tag, job)

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        part, job.context = job.context, None  # A cycle would wait for the collector.
        part.outcomes = outcomes
        self._standing = max(self._standing, job.standing)
        if outcomes[0][0] & REFUSED:
            self._is_refused = True
        else:
            part.job = job
        self._part_ended()

    def failed(self, job: Job, reason: str) -> None:
        if take_over(self._shards, job, self, reason):
            return
        # The other parts have their verdicts, so the standby must not judge the whole request.
        is_unjudged = job.charges[0].local and job.standing is not Standing.LOCAL
        self._standing = max(self._standing, Standing.UNJUDGED if is_unjudged else Standing.LOCAL)
        self._failure = reason
        self._part_ended()

    def _part_ended(self) -> None:
        self._awaited -= 1
        if self._awaited:
            return
        job, outcomes = self._job, self._joined_outcomes()
        # A refusal stands, whatever a silent shard would have said.
        is_refused = self._is_refused or self._are_all_quotas_over(outcomes)
        has_failed = bool(self._failure) and not is_refused
        must_undo = is_refused or (has_failed and job.charges[0].on_failure is OnFailure.deny)
        is_heard = job.listener and not (is_refused or has_failed)
        job.taken_us = taken_us = [0] * len(outcomes)
        for part in self._parts:
            if part.job:
                for own, position in enumerate(part.charges):
                    taken_us[position] = part.job.time_of(own)
                if not is_heard:
                    release_claims(self._shards, part.job.claims)
                elif part.job.claims:
                    job.claims = (job.claims or []) + part.job.claims
                ending = ABANDON if has_failed else CONFIRM
                self._follow_up(part, outcomes, must_undo, ending)
        if job.standing is not Standing.SHARED_ONLY:
            job.standing = self._standing
        if has_failed:
            job.fail(self._failure)
        elif listener := job.listener:
            job.listener = None
            if is_refused:
                outcomes = as_refused(outcomes)
            listener.decided(job, outcomes)

    def _joined_outcomes(self) -> list[Outcome]:
        """Return one for each charge. A receipt counts as redeemed if any of its copies was."""
        found: dict[int, Outcome] = {}
        for part in self._parts:
            for position, outcome in zip(part.charges, part.outcomes, strict=False):
                found[position] = min(outcome, found.get(position, outcome))
        return [found.get(position, NO_OUTCOME) for position in range(len(self._charges))]

    def _are_all_quotas_over(self, outcomes: list[Outcome]) -> bool:
        quotas = [
            outcome[0] & OVER and not limit.shadow
            for limit, outcome in zip(self._job.charges[0].limits, outcomes, strict=True)
            if limit.quota
        ]
        return bool(quotas) and all(quotas)

    def _follow_up(
        self, part: _Part, outcomes: list[Outcome], must_undo: bool, ending: int
    ) -> None:
        """Give a part's costs back if need be, and end those that are pending."""
        if not (job := endings(part.charges, outcomes, self._job, must_undo, ending)):
            return
        if part.job and part.job.standing is Standing.LOCAL and self._shards.fallback:
            self._shards.fallback.adjust(job, range(len(job.charges[1])), is_unsent=True)
        else:
            self._shards.submit_to(part.tag, job)
