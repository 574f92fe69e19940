"""One connection to one Redis server, and its queue.

While one round trip is in flight, new requests queue, and the next one decides them all. No
request waits for company: a lone one leaves at once.
"""

import asyncio
import logging
from collections import deque
from functools import partial
from itertools import chain
from math import inf
from time import monotonic
from typing import Final, NoReturn

from ratekeeper_server.charges import NO_ROOM, REFUSED, TRIAL, Kind, Outcome
from ratekeeper_server.engine.fallback import adjust_locally, overflow
from ratekeeper_server.engine.job import PATIENCE, Backend, Job, release_claims
from ratekeeper_server.engine.retry_queue import RetryQueue
from ratekeeper_server.engine.room import Room
from ratekeeper_server.engine.surroundings import Surroundings
from ratekeeper_server.model import LimitName
from ratekeeper_server.store.connection import IsCluster, StoreUnfit
from ratekeeper_server.store.link import Link, Redirection, Reply, StoreError
from ratekeeper_server.store.script import outcomes
from ratekeeper_server.store.topology import Node

log = logging.getLogger(__name__)

BATCH_CHARGES: Final = 384  # This keeps one call from holding Redis for over a millisecond or so.
ROUND_CHARGES: Final = 3 * BATCH_CHARGES
MAX_QUEUED: Final = 32_768
RECONNECT_PAUSE: Final = 0.1
STALLED_AFTER: Final = 0.25


class ShardQueue:
    """The backend for one Redis server, which may be a shard of a cluster."""

    def __init__(
        self, around: Surroundings, backend: Backend, name: str, node: Node | None = None
    ) -> None:
        """`backend` takes the releases that this queue's jobs give rise to."""
        self.name, self.node = name, node
        self.room = Room(around.company) if around.company else None
        self._closed = frozenset[LimitName]()  # The round in flight has these limits closed.
        self.has_connected = False
        self.is_down = False  # This is the breaker: while it is true, jobs fail at once.
        self._logged_fault = ""
        self._stats = around.stats
        self._overload = around.overload
        self._backend = backend
        # The standby, which has no company, must take the whole queues of several shards at once.
        self._max_queued = MAX_QUEUED if around.company else 4 * MAX_QUEUED
        self._store = around.store
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._queue: deque[Job] = deque()
        self.retries = RetryQueue()
        self._round_due = False
        self._was_refused = False  # The last link ended because Redis would not run a call on it.
        self._in_flight: list[list[Job]] = []
        self._round_began = 0.0
        self._round_deadline = inf
        self._extended_round = -inf  # The round that began then has had its deadline put off.
        # One timer serves every deadline.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = inf

    def submit(self, job: Job) -> None:
        if self.is_down:
            return self._drop(job)
        if len(self._queue) >= self._max_queued:
            return self._drop(job, "too many requests are waiting")
        self._queue.append(job)
        if job.deadline < self._alarm_at:
            self._set_alarm(job.deadline)
        if not self._round_due:
            # After this turn of the loop, which may bring more requests.
            self._round_due = True
            self._loop.call_soon(self._start_round)

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self.retries.jobs or self._in_flight) and not self.is_down

    @property
    def backlog(self) -> int:
        """The requests that wait for lack of capacity, and not because Redis is silent."""
        is_stalled = self._in_flight and monotonic() > self._round_began + STALLED_AFTER
        return 0 if is_stalled or not self._link else len(self._queue)

    def hand_over(self, successor: Backend) -> None:
        """Pass on the work of a queue that has nothing in flight, and will not be used again."""
        for job in self._queue:
            if not _is_wanted(job):
                self.retries.keep(job)
        jobs = [*self.retries.jobs, *filter(_is_wanted, self._queue)]
        self._queue.clear()
        self.retries = RetryQueue()
        for job in jobs:
            successor.submit(job)

    async def _connect(self) -> Link:
        return await self._store.connect(self._finish_round)

    async def run(self) -> NoReturn:
        """Keep a connection open. Raises IsCluster, or StoreUnfit if the start finds a fault."""
        while True:
            try:
                self._link = link = await self._connect()
            except IsCluster:
                raise
            except StoreError as error:
                if isinstance(error, StoreUnfit) and not self.has_connected:
                    raise
                self._note_failure(error)
                self._go_down(error)
                await asyncio.sleep(RECONNECT_PAUSE)
                continue
            if self.is_down:
                log.warning("%s is available", self.name)
                self.is_down = False
            self.has_connected = True
            connected_at = monotonic()
            self._start_round()
            memory = partial(self._store.memory, self.node)
            watching = self.room and asyncio.create_task(self.room.watch(memory))
            try:
                cause = await asyncio.shield(link.ended)
            finally:
                if watching:
                    watching.cancel()
                link.end(StoreError("it is no longer needed"))
            has_failed = self._abandon_round(cause) or self._was_refused
            self._was_refused = False
            if has_failed and monotonic() < connected_at + RECONNECT_PAUSE:
                await asyncio.sleep(RECONNECT_PAUSE)  # this Redis may fail every call

    def _abandon_round(self, cause: StoreError) -> bool:
        """Returns whether one was in flight."""
        self._link, self._round_deadline = None, inf
        jobs, self._in_flight = list(chain(*self._in_flight)), []
        if jobs:
            log.warning("a call to %s failed: %s", self.name, cause)
            self._note_failure(cause)
        for job in jobs:
            job.fail("Redis is unavailable")
            release_claims(self._backend, job.claims)
            if job.charges[0].kind is Kind.REPEATABLE:
                self.retries.keep(job)
        return bool(jobs)

    def _note_failure(self, error: StoreError) -> None:
        self._stats.note_failure(f"{self.name}: {error}" if self.node else str(error))

    def _go_down(self, error: StoreError) -> None:
        if not self.is_down:
            log.error(
                "%s is unavailable, so `on_failure` decides until it answers: %s", self.name, error
            )
            self.is_down = True
            jobs, self._queue = self._queue, deque()
            for job in jobs:
                self._drop(job)
        elif isinstance(error, StoreUnfit) and str(error) != self._logged_fault:
            # The outage began for another reason, and this one will not pass by itself.
            log.error("%s is still unavailable: %s", self.name, error)
        else:
            return
        self._logged_fault = str(error)

    def _start_round(self) -> None:
        if self._in_flight or not self._link or self._link.ended.done():
            return  # whatever ends that wait starts the next round
        queue, retries, room = self._queue, self.retries, ROUND_CHARGES
        jobs = []
        while retries.jobs and room > 0:
            jobs.append(retries.pop())
            room -= len(jobs[-1].charges[1])
        while queue and room > 0:
            job = queue.popleft()
            if job.listener or job.deadline == inf:
                jobs.append(job)
                room -= len(job.charges[1])
            else:  # Its deadline has passed.
                retries.keep(job)
        if not jobs and retries.jobs:
            return self._start_round()
        self._round_due = bool(jobs)
        if jobs:
            self._in_flight = [jobs]
            if self.room:
                self._closed = self.room.closed
            try:
                self._in_flight = self._send(self._link, jobs, ROUND_CHARGES - room)
            except Exception as error:  # a bug, which must not leave the round open for ever
                log.exception("could not send a round")
                self._link.end(StoreError(error))
            self._round_began = monotonic()
            self._round_deadline = self._round_began + self._store.timeout
            if self._round_deadline < self._alarm_at:
                self._set_alarm(self._round_deadline)

    def _send(self, link: Link, jobs: list[Job], charges: int) -> list[list[Job]]:
        """Returns the jobs of each script call."""
        batches = in_batches(jobs, charges)
        link.send([self._store.script.command(batch, self._closed) for batch in batches])
        return batches

    def _redirected(self, batch: list[Job], redirection: Redirection) -> None:
        """Deal with a call that has not run. The next connection finds out what has changed."""
        self._was_refused = True
        if self._link:
            self._link.retire(StoreError(f"Redis answered {redirection.kind}"))
        for job in batch:
            job.claims = None
            self.submit(job)

    def _finish_round(self, replies: list[Reply]) -> None:
        batches, self._in_flight, self._round_deadline = self._in_flight, [], inf
        had_closed = bool(self._closed)
        self._start_round()  # first, so that Redis works while we answer
        for batch, reply in zip(batches, replies, strict=True):
            if isinstance(reply, bytes):
                self._answer(batch, reply, had_closed)
            else:
                self._redirected(batch, reply)

    def _answer(self, batch: list[Job], reply: bytes, had_closed: bool) -> None:
        results = outcomes(reply)
        if self.room and self.room.is_watched:
            self.room.note(batch, results)
        now_us, end = results[-1][0], 0
        middle = batch[len(batch) // 2]  # The jobs queued in order, so this one stands for all.
        if middle.charges[0] is not TRIAL:
            self._stats.batches.observe(len(batch))
            self._stats.latency.observe(monotonic() - middle.submitted, len(batch))
        for job in batch:
            start = end
            end += len(job.charges[1])
            if had_closed and _lacks_room(results[start:end]):
                listener, job.listener, job.decided_us = job.listener, None, now_us
                overflow(self._backend, job, listener, results[start:end])
                continue
            if listener := job.listener:
                job.listener, job.decided_us = None, now_us
                try:
                    listener.decided(job, results[start:end])
                    continue
                except Exception:
                    log.exception("could not answer a request")
                    listener.failed(job, "the answer could not be built")
            if not results[start][0] & REFUSED:
                release_claims(self._backend, job.claims)

    def _drop(self, job: Job, reason: str = "Redis is unavailable") -> None:
        """End a job that has not run."""
        adjust_locally(self._backend, job)
        job.fail(reason)
        self.retries.keep(job)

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
            self._time_out_round(self._link, now)
        soonest = self._round_deadline
        for job in list(chain(*self._in_flight, self._queue)):
            if job.deadline <= now:
                timeout = (job.deadline - job.submitted) / PATIENCE
                if job.listener and now > job.submitted + timeout:
                    self._overload.note_late_answer(timeout)
                job.fail("Redis did not answer in time")
            elif job.listener and job.deadline < soonest:
                soonest = job.deadline
        if soonest < self._alarm_at:
            self._set_alarm(soonest)

    def _time_out_round(self, link: Link, now: float) -> None:
        """Give up on Redis, but only after a last look for its reply.

        If this process has been frozen or starved, its timers fire before it reads its sockets.
        Redis then gets back the time by which we are late, or its breaker would open for nothing.
        """
        if self._extended_round != self._round_began:
            self._extended_round = self._round_began
            self._round_deadline = now + min(now - self._round_deadline, self._store.timeout)
            return
        self._round_deadline = inf
        error = StoreError(f"no answer within {self._store.timeout:g} s")
        link.end(error)
        self._go_down(error)


def _is_wanted(job: Job) -> bool:
    """Return whether a job is still to be sent, which it is not once its deadline has passed."""
    return bool(job.listener) or job.deadline == inf


def _lacks_room(own: list[Outcome]) -> bool:
    """Return whether a request has passed, but for a caller that a closed limit has no key for."""
    return not own[0][0] & REFUSED and any(flags & NO_ROOM for flags, _, _, _, _ in own)


def in_batches(jobs: list[Job], charges: int) -> list[list[Job]]:
    """The jobs have at most `charges` between them."""
    if charges <= BATCH_CHARGES:
        return [jobs]
    batches: list[list[Job]] = []
    room = 0
    for job in jobs:
        if room <= 0:
            batches.append(batch := list[Job]())
            room = BATCH_CHARGES
        batch.append(job)
        room -= len(job.charges[1])
    return batches
