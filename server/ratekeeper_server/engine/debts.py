"""Work that must be done even though nobody waits for it any more."""

from collections import deque
from math import inf
from time import monotonic
from typing import Final

from ratekeeper_server.engine.job import Chore, Job
from ratekeeper_server.model import FORCE, REDEEM, RELEASE

MAX_BYTES: Final = 16 << 20


def is_owed(job: Job) -> bool:
    """Whether it is a release or a late charge.

    A bare refund is not owed, since what it would give back may never have been taken.
    """
    actions = {action for _, _, _, action in job.charges}
    return actions <= {RELEASE, FORCE} or REDEEM in actions


def debt_of(job: Job) -> Job:
    """The same work without the caller, and all that it refers to."""
    debt = Chore()
    debt.charges, debt.holds, debt.waiting, debt.deadline = job.charges, None, False, inf
    debt.submitted = monotonic()
    return debt


class Debts:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self._bytes = 0

    def keep(self, job: Job) -> None:
        """Keep it if it is owed, and there is room."""
        # Half of the room is only for releases, which are small.
        room = MAX_BYTES if job.charges[0][3] == RELEASE else MAX_BYTES // 2
        if is_owed(job) and (total := self._bytes + _size(job)) <= room:
            self.jobs.append(debt_of(job))
            self._bytes = total

    def pop(self) -> Job:
        job = self.jobs.popleft()
        self._bytes -= _size(job)
        return job


def _size(job: Job) -> int:
    """Roughly its memory."""
    return sum(200 + len(subject) for _, subject, _, _ in job.charges)
