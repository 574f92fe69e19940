"""The calls that follow a check: renewals, releases, settlements and reports.

All of them are safe to repeat.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final, NamedTuple, TypeAlias

from ratekeeper._codec import cost_fields, parse
from ratekeeper._costs import Price
from ratekeeper._failures import Unavailable
from ratekeeper._transport import Transport
from ratekeeper._types import Decision
from ratekeeper.v1 import limiter_pb2 as pb

log = logging.getLogger("ratekeeper")

Done: TypeAlias = Callable[[bool | Exception], object]

RETRY_PAUSE: Final = 0.5
SETTLE_PATIENCE: Final = 600.0
MAX_RETRIED: Final = 10_000
_IDLE_TURN: Final = 20.0  # The thread ends at most this long after its last standby has.


class Errand(NamedTuple):
    """A call that is repeated for `patience` seconds while the service is away."""

    method: str
    request: bytes
    patience: float = 0
    on_success: Callable[[], object] | None = None


def release(lease: str, length: float) -> Errand:
    return Errand("Release", pb.LeaseRequest(lease=lease).SerializeToString(), length)


def settlement(decision: Decision, price: Price) -> Errand:
    request = pb.SettleRequest(receipt=decision._receipt or b"", **cost_fields(price))
    return Errand("Settle", request.SerializeToString(), SETTLE_PATIENCE, decision._forget_refusal)


def report(decision: Decision, status: int, costs: Mapping[str, float]) -> Errand:
    request = pb.ReportRequest(ticket=decision._ticket, status=status, costs=costs)
    return Errand("Report", request.SerializeToString(), SETTLE_PATIENCE, decision._forget_refusal)


def _is_found(reply: bytes) -> bool:
    return parse(pb.LeaseResponse, reply).held  # The other replies are the same on the wire.


@dataclass(slots=True, eq=False)
class _Turn:
    """An errand's place in the schedule. One with `every` recurs, and may have nothing to send."""

    errand: Errand | None
    due: float
    every: float = 0
    give_up_at: float = 0


class Errands:
    """One thread renews every lease, and tries again what found the service away."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending: set[_Turn] = set()
        self._changed = threading.Condition()
        self._wakes_at: float | None = None  # None while there is no thread

    def start(self, errand: Errand, done: Done) -> None:
        """Make a call now. `done` hears of the first attempt, as false if the service was away."""
        turn = _Turn(errand, 0, give_up_at=monotonic() + errand.patience)

        def finish(result: bool | Exception) -> None:
            self._finish(turn, errand, result)
            done(False if isinstance(result, Unavailable) else result)

        self._transport.start(errand.method, errand.request, _is_found, finish)

    def renew(self, lease: str, length: float) -> "Standby":
        """Renew a lease until the standby ends."""
        request = pb.LeaseRequest(lease=lease).SerializeToString()
        return self.stand_by(Errand("Renew", request), length / 3)

    def stand_by(self, meanwhile: Errand | None = None, every: float = _IDLE_TURN) -> "Standby":
        turn = _Turn(meanwhile, monotonic() + every, every)
        self._schedule(turn)
        return Standby(self, turn)

    def _cancel(self, turn: _Turn) -> None:
        with self._changed:
            self._pending.discard(turn)

    def _make_last(self, turn: _Turn, errand: Errand | None) -> None:
        with self._changed:
            turn.errand, turn.every, turn.due = errand, 0, 0
            turn.give_up_at = monotonic() + (errand.patience if errand else 0)
            if self._wakes_at is not None:
                self._wakes_at = 0
                self._changed.notify()

    def _finish(self, turn: _Turn, errand: Errand, result: bool | Exception) -> None:
        if errand.on_success and not isinstance(result, Exception):
            errand.on_success()
        is_away, retry_at = isinstance(result, Unavailable), monotonic() + RETRY_PAUSE
        with self._changed:
            if errand is not turn.errand:  # A release has replaced this renewal.
                return
            if not turn.every:
                if is_away and retry_at < turn.give_up_at and len(self._pending) < MAX_RETRIED:
                    turn.due = retry_at
                    self._schedule(turn)
            elif turn in self._pending and is_away:
                turn.due = min(turn.due, retry_at)
                self._schedule(turn)
            elif turn in self._pending and result is not True:
                self._pending.remove(turn)
                log.warning("a lease ran out while its work went on; the slot may be taken twice")

    def _schedule(self, turn: _Turn) -> None:
        with self._changed:
            self._pending.add(turn)
            if self._wakes_at is None:
                self._wakes_at = turn.due
                threading.Thread(target=self._run, name="ratekeeper-errands", daemon=True).start()
            elif turn.due < self._wakes_at:
                self._wakes_at = turn.due
                self._changed.notify()

    def _run(self) -> None:
        while (due := self._wait()) is not None:
            for turn, errand in due:
                finish = partial(self._finish, turn, errand)
                self._transport.start(errand.method, errand.request, _is_found, finish)

    def _wait(self) -> list[tuple[_Turn, Errand]] | None:
        with self._changed:
            while self._wakes_at is not None and (pause := self._wakes_at - monotonic()) > 0:
                self._changed.wait(pause)
            if not self._pending:
                self._wakes_at = None
                return None
            now = monotonic()
            due = [turn for turn in self._pending if turn.due <= now]
            for turn in due:
                if turn.every:
                    turn.due = now + turn.every
                else:
                    self._pending.remove(turn)
            self._wakes_at = min((turn.due for turn in self._pending), default=now)
            return [(turn, turn.errand) for turn in due if turn.errand]

    def close(self) -> None:
        """Close the transport. If errands still need it, it closes when it is freed."""
        with self._changed:
            is_needed = bool(self._pending)
        if not is_needed:
            self._transport.close()


class Standby:
    """A place in the schedule that is kept for a hold's last errand, if it has one."""

    def __init__(self, errands: Errands, turn: _Turn) -> None:
        self._errands, self._turn = errands, turn

    def finish(self, errand: Errand | None, done: Done) -> None:
        """Give the place up, and make the call now."""
        self._errands._cancel(self._turn)
        if errand:
            self._errands.start(errand, done)
        else:
            done(False)

    def leave(self, errand: Errand | None) -> None:
        """Leave the call to the thread.

        This is safe within the garbage collector: it neither calls gRPC nor resizes the schedule.
        """
        self._errands._make_last(self._turn, errand)
