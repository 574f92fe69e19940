"""Sends the checks of an event loop together, and no faster than the service answers them."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Final
from weakref import WeakValueDictionary

from ratekeeper._base import MAX_REQUEST_BYTES, Check, Session
from ratekeeper._codec import encode_many, parse_many, parse_one
from ratekeeper._costs import nothing_of
from ratekeeper._follow_ups import release, settlement
from ratekeeper.v1 import limiter_pb2 as pb

MAX_CHECKS: Final = 32  # so that the service decides one call while we read the answers to another
_FEWEST_TO_SPLIT: Final = 8  # With fewer checks, a second call costs more than it saves.
# This many checks may be unanswered for each second of the timeout. The service decides them in a
# small part of that time, even while it serves other callers.
WINDOW_PER_SECOND: Final = 2560
MAX_WINDOW: Final = 4096
_BYTES_PER_CHECK: Final = 1024  # A large check counts as several.

type Answer = pb.Decision | Exception
type _Waiter = tuple[Check, asyncio.Future[Answer]]


class Batcher:
    """Keeps a queue of checks for each event loop, and starts afresh after a fork or a close."""

    def __init__(self, timeout: float) -> None:
        self._window = min(max(timeout * WINDOW_PER_SECOND, MAX_CHECKS), MAX_WINDOW)
        # A queue lives only as long as its loop or one of its calls has work for it.
        self._queues: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, Session], _Queue] = (
            WeakValueDictionary()
        )
        self._last: _Queue | None = None  # This one is kept, or each lone check would make its own.

    def add(self, check: Check) -> asyncio.Future[Answer]:
        key, queue = (asyncio.get_running_loop(), check.session), self._last
        if queue is None or queue.key != key:
            queue = self._last = self._queues.setdefault(key, _Queue(*key, self._window))
        return queue.add(check)


class _Queue:
    """The checks of one loop. Those beyond the window wait here, where no deadline runs.

    Sent all at once, the end of a large burst would time out behind its own beginning.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, session: Session, window: float) -> None:
        self._loop, self._transport = loop, session.transport
        self.key = loop, session
        self._room = self._window = window
        self._waiting: deque[_Waiter] = deque()

    def add(self, check: Check) -> asyncio.Future[Answer]:
        future = self._loop.create_future()
        if not self._waiting:  # Otherwise a flush is due, or an answer will bring one.
            self._loop.call_soon(self._flush)
        self._waiting.append((check, future))
        return future

    def _flush(self) -> None:
        parse: Callable[[bytes], Sequence[Answer]]
        size = self._batch_size()
        while self._room > 0 and (batch := self._next_batch(size)):
            if len(batch) == 1:
                method, request, parse = "Check", batch[0][0].request, _parse_lone
            else:
                method, parse = "CheckMany", partial(parse_many, len(batch))
                request = encode_many([check.request for check, _ in batch])
            weight = max(len(batch), len(request) // _BYTES_PER_CHECK)
            self._room -= weight
            self._transport.start(method, request, parse, partial(self._answered, batch, weight))

    def _batch_size(self) -> int:
        """Return how many checks a call may have now.

        If all of a busy application's requests shared one call, its loop would be idle until the
        answer came. Calls can overtake each other, so one caller's checks are not split for this.
        """
        count = len(self._waiting)
        if _FEWEST_TO_SPLIT <= count <= MAX_CHECKS and self._room == self._window:
            is_distinct = len({check.entry for check, _ in self._waiting}) == count
            return (count + 1) // 2 if is_distinct else count
        return MAX_CHECKS

    def _next_batch(self, size: int) -> list[_Waiter]:
        batch: list[_Waiter] = []
        waiting, bytes_left = self._waiting, MAX_REQUEST_BYTES
        while waiting and len(batch) < size:
            check, future = waiting[0]
            if not future.cancelled():
                bytes_left -= len(check.request) + 4
                if batch and bytes_left < 0:
                    break
                batch.append((check, future))
            waiting.popleft()
        return batch

    def _answered(
        self, batch: list[_Waiter], weight: int, result: Sequence[Answer] | Exception
    ) -> None:
        """Pass a call's result from grpcio's thread to the loop."""
        answers = [result] * len(batch) if isinstance(result, Exception) else result
        try:
            self._loop.call_soon_threadsafe(self._deliver, batch, weight, answers)
        except RuntimeError:  # The loop is closed.
            for (check, _), answer in zip(batch, answers, strict=True):
                abandon(check, answer)

    def _deliver(self, batch: list[_Waiter], weight: int, answers: Sequence[Answer]) -> None:
        for (check, future), answer in zip(batch, answers, strict=True):
            if future.cancelled():
                abandon(check, answer)
            else:
                future.set_result(answer)
        self._room += weight
        if self._waiting:
            self._flush()


def _parse_lone(reply: bytes) -> Sequence[Answer]:
    return [parse_one(reply)]


def abandon(check: Check, answer: Answer) -> None:
    """Give back the slots and the estimate of a caller that left before its work could begin."""
    if isinstance(answer, Exception):
        return
    follow_ups = check.session.follow_ups
    if answer.lease:
        follow_ups.start(release(answer.lease, answer.lease_ms / 1000), lambda _: None)
    if answer.receipt:
        follow_ups.start(settlement(check.conclude(answer), nothing_of(check.cost)), lambda _: None)


def from_thread[T](future: asyncio.Future[T], result: T) -> None:
    def deliver() -> None:
        if not future.cancelled():
            future.set_result(result)

    with suppress(RuntimeError):  # the loop is closed
        future.get_loop().call_soon_threadsafe(deliver)
