"""Hands a check to the standby when Redis gives no verdict, or has no room for a new caller."""

from collections.abc import Sequence
from functools import partial

from ratekeeper_server.charges import (
    NO_ROOM,
    REDEEM,
    REFUSED,
    TAKE,
    UNJUDGED_OUTCOME,
    Kind,
    Outcome,
    as_refused,
    one_by_one,
)
from ratekeeper_server.engine.giving_back import endings
from ratekeeper_server.engine.job import Backend, Job, Listener, Standing, release_claims
from ratekeeper_server.model import Algorithm, OnFailure


def take_over(backend: Backend, job: Job, listener: Listener, reason: str) -> bool:
    """Start to judge a failed job's `local` limits. If so, the listener will hear of it again."""
    plan = job.charges[0]
    if job.standing or not (plan.local and backend.fallback) or plan.on_failure is OnFailure.deny:
        return False
    job = job.copy()  # The queue that failed it may still hear of it, and release its claims.

    def finish(judged: Sequence[Outcome] | None) -> None:
        if judged is None:
            job.standing = Standing.UNJUDGED
            return listener.failed(job, reason)
        job.standing = Standing.LOCAL
        outcomes = _joined([UNJUDGED_OUTCOME] * len(plan.limits), plan.local, judged)
        if outcomes[0][0] & REFUSED or plan.on_failure is OnFailure.allow:
            return listener.decided(job, outcomes)
        release_claims(backend, job.claims)
        listener.failed(job, reason)  # Another of its limits leaves the answer to the caller.

    backend.fallback.judge(job, plan.local, True, finish)
    return True


def adjust_locally(backend: Backend, job: Job) -> None:
    """Let the standby learn of a report or a late charge that Redis cannot take now."""
    plan = job.charges[0]
    # Only Redis can tell whether a receipt is unspent, and a client repeats a failed settlement.
    if backend.fallback and plan.kind is not Kind.CHECK and REDEEM not in plan.actions:
        local = [at for at, limit in enumerate(plan.limits) if limit.on_failure is OnFailure.local]
        backend.fallback.adjust(job, local)


def overflow(
    backend: Backend, job: Job, listener: Listener | None, outcomes: list[Outcome]
) -> None:
    """Finish a job that has passed in Redis, except for the keys that it had no room to make."""
    plan = job.charges[0]
    new = [at for at, outcome in enumerate(outcomes) if outcome[0] & NO_ROOM]
    outcomes = [UNJUDGED_OUTCOME if each[0] & NO_ROOM else each for each in outcomes]
    counts = [at for at in new if plan.limits[at].algorithm is not Algorithm.receipt]
    takes = [at for at in counts if plan.actions[at] == TAKE and not plan.limits[at].shadow]
    if backend.fallback:
        backend.fallback.adjust(job, counts)
    if not listener:
        return release_claims(backend, job.claims)
    if not takes:
        return listener.decided(job, outcomes)
    finish = partial(_finish_overflow, backend, job, listener, outcomes, takes)
    if backend.fallback and job.standing is not Standing.SHARED_ONLY:
        job.standing = Standing.OVERFLOW
        backend.fallback.judge(job, takes, False, finish)
    else:
        finish(None)


def _finish_overflow(
    backend: Backend,
    job: Job,
    listener: Listener,
    outcomes: list[Outcome],
    positions: list[int],
    judged: Sequence[Outcome] | None,
) -> None:
    if judged is None:
        job.standing = job.standing if job.standing is Standing.SHARED_ONLY else Standing.UNJUDGED
        release_claims(backend, job.claims)
        return listener.failed(job, "Redis has no room for new callers of this limit")
    if judged[0][0] & REFUSED:
        release_claims(backend, job.claims)
        if undo := endings(dict(enumerate(one_by_one(job.charges))), outcomes, job, must_undo=True):
            undo.route = job.route
            backend.submit(undo)
    listener.decided(job, _joined(outcomes, positions, judged))


def _joined(
    outcomes: list[Outcome], positions: Sequence[int], judged: Sequence[Outcome]
) -> list[Outcome]:
    """Return a request's outcomes with the standby's in their places, and its refusal in all."""
    for at, outcome in zip(positions, judged, strict=True):
        outcomes[at] = outcome
    if judged[0][0] & REFUSED:
        return as_refused(outcomes)
    return outcomes
