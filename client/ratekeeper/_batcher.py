"""Sends the checks of one turn of an event loop in one call."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Final, TypeAlias

from ratekeeper._base import MAX_REQUEST_BYTES, Check
from ratekeeper._codec import encode_many, parse_many
from ratekeeper.v1 import limiter_pb2 as pb

MAX_CHECKS: Final = 32  # so that the service decides one call while we read the answers to another

Answer: TypeAlias = pb.Decision | Exception
_Batch: TypeAlias = list[tuple[Check, asyncio.Future[Answer]]]


class Batcher:
    def __init__(self) -> None:
        self._waiting: dict[asyncio.AbstractEventLoop, _Batch] = {}

    def add(self, check: Check) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if loop not in self._waiting:
            self._waiting[loop] = []
            loop.call_soon(self._flush, loop)
        self._waiting[loop].append((check, future))
        return future

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        batch: _Batch = []
        room = MAX_REQUEST_BYTES
        for waiter in self._waiting.pop(loop):
            check, future = waiter
            size = len(check.request) + 4
            if batch and (size > room or len(batch) == MAX_CHECKS):
                _send(loop, batch)
                batch, room = [], MAX_REQUEST_BYTES
            if not future.cancelled():
                batch.append(waiter)
                room -= size
        if batch:
            _send(loop, batch)


def _send(loop: asyncio.AbstractEventLoop, batch: _Batch) -> None:
    def done(result: Sequence[Answer] | Exception) -> None:
        answers = [result] * len(batch) if isinstance(result, Exception) else result
        try:
            loop.call_soon_threadsafe(_deliver, batch, answers)
        except RuntimeError:  # the loop is closed
            for (check, _), answer in zip(batch, answers, strict=True):
                abandon(check, answer)

    request = encode_many([check.request for check, _ in batch])
    batch[0][0].session.transport.start("CheckMany", request, partial(parse_many, len(batch)), done)


def _deliver(batch: _Batch, answers: Sequence[Answer]) -> None:
    for (check, future), answer in zip(batch, answers, strict=True):
        if future.cancelled():
            abandon(check, answer)
        else:
            future.set_result(answer)


def abandon(check: Check, answer: Answer) -> None:
    """Give back the slots of a caller that is gone."""
    if not isinstance(answer, Exception) and answer.lease:
        check.session.errands.release(answer.lease, answer.lease_ms / 1000, lambda _: None)


def from_thread(future: asyncio.Future[bool | Exception], result: bool | Exception) -> None:
    def deliver() -> None:
        if not future.cancelled():
            future.set_result(result)

    with suppress(RuntimeError):  # the loop is closed
        future.get_loop().call_soon_threadsafe(deliver)
