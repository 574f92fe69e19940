"""The calls that follow a check: renewals, releases and settlements. All are safe to repeat."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final

from ratekeeper._codec import parse
from ratekeeper._failures import Unavailable
from ratekeeper._transport import Transport
from ratekeeper.v1 import limiter_pb2 as pb

log = logging.getLogger("ratekeeper")

RETRY_PAUSE: Final = 0.5
SETTLE_PATIENCE: Final = 600.0
MAX_RETRIED: Final = 10_000


def _is_found(reply: bytes) -> bool:
    return parse(pb.LeaseResponse, reply).held  # a SettleResponse is the same on the wire


@dataclass(slots=True, eq=False)
class _Errand:
    method: str
    request: bytes
    due: float
    every: float = 0  # for a renewal
    give_up_at: float = 0  # for the others


class Errands:
    """One thread renews every lease, and tries again what found the service away."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending: dict[object, _Errand] = {}
        self._changed = threading.Condition()
        self._wakes_at: float | None = None  # None while there is no thread

    def keep(self, lease: str, length: float) -> "Lease":
        request = pb.LeaseRequest(lease=lease).SerializeToString()
        renewal = _Errand("Renew", request, monotonic() + length / 3, length / 3)
        self._schedule(lease, renewal)
        return Lease(self, lease, length, renewal)

    def release_later(self, renewal: _Errand, length: float) -> None:
        """Safe within the garbage collector: it neither calls gRPC nor resizes anything."""
        with self._changed:
            renewal.method, renewal.every, renewal.due = "Release", 0, 0
            renewal.give_up_at = monotonic() + length
            if self._wakes_at is not None:
                self._wakes_at = 0
                self._changed.notify()

    def release(
        self, lease: str, length: float, done: Callable[[bool | Exception], object]
    ) -> None:
        with self._changed:
            self._pending.pop(lease, None)
        request = pb.LeaseRequest(lease=lease).SerializeToString()
        self._begin("Release", request, length, done)

    def settle(self, receipt: bytes, cost: int, done: Callable[[bool | Exception], object]) -> None:
        request = pb.SettleRequest(receipt=receipt, cost=cost).SerializeToString()
        self._begin("Settle", request, SETTLE_PATIENCE, done)

    def _begin(
        self,
        method: str,
        request: bytes,
        patience: float,
        done: Callable[[bool | Exception], object],
    ) -> None:
        errand = _Errand(method, request, 0, give_up_at=monotonic() + patience)

        def finish(result: bool | Exception) -> None:
            self._finish(errand, errand, result)
            done(False if isinstance(result, Unavailable) else result)

        self._transport.start(method, request, _is_found, finish)

    def _finish(self, key: object, errand: _Errand, result: bool | Exception) -> None:
        is_away, retry_at = isinstance(result, Unavailable), monotonic() + RETRY_PAUSE
        with self._changed:
            if not errand.every:
                if is_away and retry_at < errand.give_up_at and len(self._pending) < MAX_RETRIED:
                    errand.due = retry_at
                    self._schedule(key, errand)
            elif key in self._pending and is_away:
                errand.due = min(errand.due, retry_at)
                self._schedule(key, errand)
            elif key in self._pending and result is not True:
                del self._pending[key]
                log.warning("a lease ran out while its work went on; the slot may be taken twice")

    def _schedule(self, key: object, errand: _Errand) -> None:
        with self._changed:
            self._pending[key] = errand
            if self._wakes_at is None:
                self._wakes_at = errand.due
                threading.Thread(target=self._run, name="ratekeeper-errands", daemon=True).start()
            elif errand.due < self._wakes_at:
                self._wakes_at = errand.due
                self._changed.notify()

    def _run(self) -> None:
        while (due := self._wait()) is not None:
            for key, errand in due:
                finish = partial(self._finish, key, errand)
                self._transport.start(errand.method, errand.request, _is_found, finish)

    def _wait(self) -> list[tuple[object, _Errand]] | None:
        with self._changed:
            while self._wakes_at is not None and (pause := self._wakes_at - monotonic()) > 0:
                self._changed.wait(pause)
            if not self._pending:
                self._wakes_at = None
                return None
            now = monotonic()
            due = [(key, errand) for key, errand in self._pending.items() if errand.due <= now]
            for key, errand in due:
                if errand.every:
                    errand.due = now + errand.every
                else:
                    del self._pending[key]
            self._wakes_at = min((errand.due for errand in self._pending.values()), default=now)
            return due

    def close(self) -> None:
        """Close the transport. If errands still need it, it closes when it is freed."""
        with self._changed:
            is_needed = bool(self._pending)
        if not is_needed:
            self._transport.close()


class Lease:
    """Slots that are renewed until one of these two is called, by the process that took them."""

    def __init__(self, errands: Errands, lease: str, length: float, renewal: _Errand) -> None:
        self._errands, self._lease, self._length, self._renewal = errands, lease, length, renewal
        self._pid = os.getpid()

    def _is_ours(self) -> bool:
        return os.getpid() == self._pid and not sys.is_finalizing()  # no thread can start then

    def release(self, done: Callable[[bool | Exception], object]) -> None:
        if self._is_ours():
            self._errands.release(self._lease, self._length, done)
        else:
            done(False)

    def abandon(self) -> None:
        """For a generator or a task that is being collected, and must not wait for anything."""
        if self._is_ours():
            self._errands.release_later(self._renewal, self._length)
