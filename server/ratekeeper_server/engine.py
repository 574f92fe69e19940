"""Gathers waiting requests into script calls.

While one round trip is in flight, new requests queue, and the next one decides them all. No
request waits for company: a lone one leaves at once.
"""

import asyncio
import logging
from collections import deque
from math import inf
from time import monotonic
from typing import Final, NoReturn

from ratekeeper_server.model import REFUSED, RELEASE, SECOND_US, TAKE, Charge, Outcome
from ratekeeper_server.store.connection import Store, StoreError, StoreSilent, StoreUnfit
from ratekeeper_server.store.leases import hold_charges
from ratekeeper_server.store.script import outcomes

log = logging.getLogger(__name__)

BATCH_CHARGES: Final = 128  # so that one call never holds Redis for long
ROUND_BATCHES: Final = 8
MAX_QUEUED: Final = 16_384
RECONNECT_PAUSE: Final = 0.1
PATIENCE: Final = 0.8  # the share of a caller's timeout after which we answer without Redis


class Job:
    """One request. A front end subclasses this to hear the result, which comes exactly once."""

    __slots__ = ("charges", "deadline", "holds", "waiting")

    lease_us = 600 * SECOND_US  # long, because a gateway cannot renew

    charges: list[Charge]
    deadline: float
    holds: list[bytes] | None
    waiting: bool

    def decided(self, outcomes: list[Outcome]) -> bool:
        """Pass the result on, and return whether the caller was still there."""
        return True

    def failed(self, reason: str) -> None:
        """No verdict could be had. The request may or may not have been counted."""


class Engine:
    def __init__(self, store: Store) -> None:
        self.ready = asyncio.Event()  # set once Redis has run the script
        self.decisions = 0
        self.failures = 0
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._queue: deque[Job] = deque()
        self._in_flight: list[list[Job]] = []
        self._outage = ""
        self._work: asyncio.Future[None] | None = None
        # One timer serves every deadline.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = inf

    def submit(self, job: Job, charges: list[Charge], timeout: float = inf) -> None:
        job.charges = charges
        job.holds = None
        job.waiting = True
        job.deadline = deadline = monotonic() + timeout * PATIENCE
        if len(self._queue) >= MAX_QUEUED:
            return self._fail(job, "too many requests are waiting")
        if self._outage:
            self._fail(job, self._outage)
            if not _must_run(job):
                return
        self._queue.append(job)
        if deadline < self._alarm_at:
            self._set_alarm(deadline)
        if self._work is not None:
            if not self._work.cancelled():
                self._work.set_result(None)
            self._work = None

    async def drain(self, grace: float) -> None:
        """Wait for queued work, such as releases, to be done."""
        give_up_at = monotonic() + grace
        while (self._queue or self._in_flight) and not self._outage and monotonic() < give_up_at:
            await asyncio.sleep(0.01)

    async def run(self) -> NoReturn:
        """Serve the queue for ever. Raises StoreUnfit if Redis is wrong for us from the start."""
        await self._connect()
        self.ready.set()
        while True:
            if not self._queue:
                self._work = self._loop.create_future()
                await self._work
            if await self._store.is_stale():
                await self._connect()
            try:
                await self._round()
            except StoreError as error:
                log.warning("a call to Redis failed: %s", error)
                for batch in self._in_flight:
                    for job in batch:
                        self._fail(job, "Redis is unavailable")
                        self._give_back(job)
                self._in_flight = []
                if isinstance(error, StoreSilent):
                    self._begin_outage(error)
                await self._connect()

    async def _connect(self) -> None:
        while True:
            try:
                await self._store.connect()
                break
            except StoreError as error:
                if isinstance(error, StoreUnfit) and not self.ready.is_set():
                    raise
                self._begin_outage(error)
                await asyncio.sleep(RECONNECT_PAUSE)
        if self._outage:
            log.warning("Redis is available")
            self._outage = ""

    def _begin_outage(self, error: StoreError) -> None:
        if self._outage:
            return
        log.error("Redis is unavailable, and calls fail until it answers: %s", error)
        self._outage = "Redis is unavailable"
        for job in list(self._queue):
            self._fail(job, self._outage)
        self._queue = deque(filter(_must_run, self._queue))

    def _next_batch(self) -> list[Job]:
        queue = self._queue
        batch = []
        room = BATCH_CHARGES
        while queue and room > 0:
            job = queue.popleft()
            if job.waiting or _must_run(job):
                batch.append(job)
                room -= len(job.charges)
        return batch

    async def _round(self) -> None:
        batches = self._in_flight = []
        while self._queue and len(batches) < ROUND_BATCHES:
            batches.append(self._next_batch())
        replies = await self._store.run([self._store.script.command(batch) for batch in batches])
        self._in_flight = []
        for batch, reply in zip(batches, replies, strict=True):
            self.decisions += len(batch)
            results = outcomes(reply)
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
                if not heard and not results[start][0] & REFUSED:
                    self._give_back(job)

    def _give_back(self, job: Job) -> None:
        """Free slots whose lease nobody has learnt of."""
        if job.holds:
            self.submit(Job(), hold_charges(job.holds, RELEASE))

    def _fail(self, job: Job, reason: str) -> None:
        if job.waiting:
            job.waiting = False
            self.failures += 1
            job.failed(reason)

    def _set_alarm(self, deadline: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = deadline
        # The loop's timers count whole milliseconds, and a shorter one would spin.
        self._alarm = self._loop.call_later(max(deadline - monotonic(), 0.001), self._expire)

    def _expire(self) -> None:
        now = monotonic()
        self._alarm_at = soonest = inf
        for job in [job for jobs in (*self._in_flight, self._queue) for job in jobs]:
            if job.deadline <= now:
                self._fail(job, "Redis did not answer in time")
            elif job.waiting:
                soonest = min(soonest, job.deadline)
        if soonest < self._alarm_at:
            self._set_alarm(soonest)


def _must_run(job: Job) -> bool:
    """Releases, refunds and late charges matter even when nobody waits for the answer."""
    return all(action != TAKE for _, _, _, action in job.charges)
