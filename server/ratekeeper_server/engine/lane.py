"""One connection and its queue: for all keys, or on a cluster for one hash tag.

While one round trip is in flight, new requests queue, and the next one decides them all. No
request waits for company: a lone one leaves at once.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from itertools import chain
from math import inf
from time import monotonic
from typing import Final, NoReturn

from ratekeeper_server.engine.job import PATIENCE, Counts, Job
from ratekeeper_server.model import FORCE, REDEEM, REFUSED, RELEASE, Charge
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.link import Link, NotRun, StoreError
from ratekeeper_server.store.script import outcomes

log = logging.getLogger(__name__)

BATCH_CHARGES: Final = 128  # so that one call never holds Redis for long
ROUND_BATCHES: Final = 8
MAX_QUEUED: Final = 16_384
MAX_OWED_BYTES: Final = 16 << 20
RECONNECT_PAUSE: Final = 0.1
MOVE_CHECK_PAUSE: Final = 0.5


class Lane:
    def __init__(
        self, store: Store, tag: int | None, counts: Counts, give_back: Callable[[Job], None]
    ) -> None:
        self.has_connected = False
        self.decided_at_us = 0  # Redis's time, for the jobs that are being answered
        self._tag = tag
        self._counts = counts
        self._give_back = give_back
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._down = False  # while true, calls fail at once
        self._queue: deque[Job] = deque()
        self._owed: deque[Job] = deque()
        self._owed_bytes = 0
        self._round_due = False
        self._in_flight: list[list[Job]] = []
        self._round_deadline = inf
        # One timer serves every deadline.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = inf

    def submit(self, job: Job, charges: list[Charge], timeout: float) -> None:
        job.charges = charges
        job.holds = None
        job.waiting = True
        job.deadline = deadline = monotonic() + timeout * PATIENCE
        if self._down:
            self._fail(job)
            return self._owe(job)
        if len(self._queue) >= MAX_QUEUED:
            self._fail(job, "too many requests are waiting")
            return self._owe(job)
        self._queue.append(job)
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        if not self._round_due:
            # After this turn of the loop, which may bring more requests.
            self._round_due = True
            self._loop.call_soon(self._start_round)

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._owed or self._in_flight) and not self._down

    def hand_over(self, submit: Callable[[Job, list[Charge], float], None]) -> None:
        """Pass on the work of a lane that never connected."""
        jobs = [*self._owed, *(job for job in self._queue if job.waiting)]
        self._queue.clear()
        for job in jobs:
            submit(job, job.charges, (job.deadline - monotonic()) / PATIENCE)

    async def run(self) -> NoReturn:
        """Keep a connection open. Raises StoreUnfit if Redis is wrong for us from the start."""
        while True:
            try:
                self._link = await self._store.connect(self._tag, self._finish_round)
            except StoreError as error:
                if isinstance(error, StoreUnfit) and not self.has_connected:
                    raise
                self._go_down(error)
                await asyncio.sleep(RECONNECT_PAUSE)
                continue
            if self._down:
                log.warning("%s is available", self._name)
                self._down = False
            self.has_connected = True
            connected_at = monotonic()
            self._start_round()
            following = asyncio.create_task(self._follow(self._link))
            try:
                cause = await self._link.ended
            finally:
                following.cancel()
            if self._abandon_round(cause) and monotonic() < connected_at + RECONNECT_PAUSE:
                await asyncio.sleep(RECONNECT_PAUSE)  # this Redis may fail every call

    @property
    def _name(self) -> str:
        return "Redis" if self._tag is None else f"the shard of hash tag {self._tag}"

    async def _follow(self, link: Link) -> None:
        while not await self._store.has_moved(self._tag):
            await asyncio.sleep(MOVE_CHECK_PAUSE)
        link.end(StoreError("another server has taken over"))

    def _abandon_round(self, cause: StoreError) -> bool:
        """Returns whether one was in flight."""
        self._link, self._round_deadline = None, inf
        jobs, self._in_flight = list(chain(*self._in_flight)), []
        if isinstance(cause, NotRun):
            for job in reversed(jobs):
                job.holds = None
                self._queue.appendleft(job)
        elif jobs:
            log.warning("a call to %s failed: %s", self._name, cause)
            for job in jobs:
                self._fail(job)
                self._give_back(job)
                if job.charges[0][3] == RELEASE:  # the one thing that is harmless to do twice
                    self._owe(job)
        return bool(jobs)

    def _go_down(self, error: StoreError) -> None:
        if not self._down:
            log.error("%s is unavailable, and calls fail until it answers: %s", self._name, error)
            self._down = True
            jobs, self._queue = self._queue, deque()
            for job in jobs:
                self._fail(job)
                self._owe(job)

    def _owe(self, job: Job) -> None:
        """Keep what must be done even though nobody waits for it any more.

        That is a release or a late charge. A bare refund is not, since what it would give back
        may never have been taken.
        """
        actions = {action for _, _, _, action in job.charges}
        if actions <= {RELEASE, FORCE} or REDEEM in actions:
            size = _size(job)
            # Half of the room is only for releases, which are small.
            if self._owed_bytes + size <= MAX_OWED_BYTES // (1 if RELEASE in actions else 2):
                debt = Job()  # without the caller, and all that it refers to
                debt.charges, debt.holds, debt.waiting, debt.deadline = (
                    job.charges,
                    None,
                    False,
                    inf,
                )
                self._owed.append(debt)
                self._owed_bytes += size

    def _start_round(self) -> None:
        if self._in_flight or not self._link or self._link.ended.done():
            return  # whatever ends that wait starts the next round
        queue, owed, batches = self._queue, self._owed, self._in_flight
        while (queue or owed) and len(batches) < ROUND_BATCHES:
            batch = []
            room = BATCH_CHARGES
            while (queue or owed) and room > 0:
                if owed:
                    job = owed.popleft()
                    self._owed_bytes -= _size(job)
                elif not (job := queue.popleft()).waiting:
                    self._owe(job)
                    continue
                batch.append(job)
                room -= len(job.charges)
            batches.append(batch)
        self._round_due = bool(batches)
        if batches:
            try:
                self._link.send([self._store.script.command(batch) for batch in batches])
            except Exception as error:  # a bug, which must not leave the round open for ever
                log.exception("could not send a round")
                self._link.end(StoreError(error))
            self._round_deadline = monotonic() + self._store.timeout
            if self._round_deadline < self._alarm_at:
                self._set_alarm(self._round_deadline)

    def _finish_round(self, replies: list[bytes]) -> None:
        batches, self._in_flight, self._round_deadline = self._in_flight, [], inf
        self._start_round()  # first, so that Redis works while we answer
        for batch, reply in zip(batches, replies, strict=True):
            results = outcomes(reply)
            self.decided_at_us = results[-1][0]
            end = 0
            for job in batch:
                start = end
                end += len(job.charges)
                heard = False
                if job.waiting:
                    job.waiting = False
                    try:
                        heard = job.decided(results[start:end])
                    except Exception:
                        log.exception("could not answer a request")
                        job.failed("the answer could not be built")
                if not heard and not results[start][0] & REFUSED:
                    self._give_back(job)

    def _fail(self, job: Job, reason: str = "Redis is unavailable") -> None:
        if job.waiting:
            job.waiting = False
            self._counts.failures += 1
            job.failed(reason)

    def _set_alarm(self, deadline: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = deadline
        # The loop's timers count whole milliseconds, and a shorter one would spin.
        self._alarm = self._loop.call_later(max(deadline - monotonic(), 0.001), self._expire)

    def _expire(self) -> None:
        now = monotonic()
        self._alarm_at = inf
        if self._link and self._round_deadline <= now:
            self._round_deadline = inf
            error = StoreError(f"no answer within {self._store.timeout:g} s")
            self._link.end(error)
            self._go_down(error)
        soonest = self._round_deadline
        for job in list(chain(*self._in_flight, self._queue)):
            if job.deadline <= now:
                self._fail(job, "Redis did not answer in time")
            elif job.waiting and job.deadline < soonest:
                soonest = job.deadline
        if soonest < self._alarm_at:
            self._set_alarm(soonest)


def _size(job: Job) -> int:
    """Roughly its memory."""
    return sum(200 + len(subject) for _, subject, _, _ in job.charges)
