"""Ends the charges that were made before their request's verdict was known."""

from collections.abc import Mapping

from ratekeeper_server.charges import (
    CONFIRM,
    OVER,
    REDEEM,
    TAKE,
    UNDO,
    UNJUDGED,
    Charge,
    Outcome,
    by_column,
)
from ratekeeper_server.engine.job import Job
from ratekeeper_server.model import Algorithm


def endings(
    made: Mapping[int, Charge],
    outcomes: list[Outcome],
    request: Job,
    must_undo: bool,
    ending: int = CONFIRM,
) -> Job | None:
    """Return the job that gives some charges back if need be, and ends those that are pending.

    The charges are by their positions in the request, whose outcomes are corrected in place.
    """
    charges: list[Charge] = []
    times: list[int] = []
    for position, (limit, subject, cost, action) in made.items():
        flags, left, _, reset_us, _ = outcomes[position]
        if action != TAKE or flags & (OVER | UNJUDGED):
            continue
        if must_undo:
            is_kept = limit.count_denied or not cost
            outcomes[position] = flags, left if is_kept else left + cost, 0, reset_us, 0
            if limit.algorithm is Algorithm.receipt:
                charges.append((limit, subject, 0, REDEEM))
            elif not is_kept and limit.algorithm is not Algorithm.semaphore:
                charges.append((limit, subject, cost, UNDO))
        if limit.provisional and cost:
            charges.append((limit, subject, cost, ending))
        times += [request.time_of(position)] * (len(charges) - len(times))
    if not charges:
        return None
    job = Job(by_column(charges))
    job.taken_us = times
    return job
