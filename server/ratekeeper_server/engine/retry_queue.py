"""Work that must be done even though nobody waits for it any more."""

from collections import deque
from typing import Final

from ratekeeper_server.charges import Kind
from ratekeeper_server.engine.job import Job

MAX_BYTES: Final = 16 << 20
# Half of the room is only for releases and reports, which are small.
_ROOM: Final = {Kind.REPEATABLE: MAX_BYTES, Kind.DEBT: MAX_BYTES // 2}


def is_owed(job: Job) -> bool:
    plan, _, _ = job.charges
    return plan.kind in _ROOM


class RetryQueue:
    """Keeps releases and debts that could not be sent, up to a bound in bytes."""

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self._bytes = 0

    def keep(self, job: Job) -> None:
        """Keep the job's charges if they are owed, and there is room."""
        plan, _, _ = job.charges
        if is_owed(job) and (total := self._bytes + _size(job)) <= _ROOM[plan.kind]:
            self.jobs.append(job.detached())
            self._bytes = total

    def pop(self) -> Job:
        job = self.jobs.popleft()
        self._bytes -= _size(job)
        return job


def _size(job: Job) -> int:
    _, subjects, _ = job.charges
    return sum(200 + len(subject) for subject in subjects)
