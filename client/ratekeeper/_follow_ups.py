"""The calls that follow a check: renewals, releases, settlements and reports.

All of them are safe to repeat.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Final, NamedTuple

from ratekeeper._codec import cost_fields, parse
from ratekeeper._costs import Price
from ratekeeper._failures import Unavailable
from ratekeeper._transport import Transport
from ratekeeper._types import Decision
from ratekeeper.v1 import limiter_pb2 as pb

log = logging.getLogger("ratekeeper")

type Done = Callable[[bool | Exception], object]

RETRY_PAUSE: Final = 0.5
SETTLE_PATIENCE: Final = 600.0
MAX_RETRIED: Final = 10_000
_IDLE_TURN: Final = 20.0  # The thread ends at most this long after its last standby has.


class FollowUp(NamedTuple):
    """A call that is repeated for `patience` seconds while the service is away."""

    method: str
    request: bytes
    patience: float = 0
    on_success: Callable[[], object] | None = None


def release(lease: str, length: float) -> FollowUp:
    return FollowUp("Release", pb.LeaseRequest(lease=lease).SerializeToString(), length)


def settlement(decision: Decision, price: Price) -> FollowUp:
    request = pb.SettleRequest(receipt=decision._receipt or b"", **cost_fields(price))
    return FollowUp(
        "Settle", request.SerializeToString(), SETTLE_PATIENCE, decision._forget_refusal
    )


def report(decision: Decision, status: int, costs: Mapping[str, float]) -> FollowUp:
    request = pb.ReportRequest(ticket=decision._ticket, status=status, costs=costs)
    return FollowUp(
        "Report", request.SerializeToString(), SETTLE_PATIENCE, decision._forget_refusal
    )


def _is_found(reply: bytes) -> bool:
    return parse(pb.LeaseResponse, reply).held  # The other replies are the same on the wire.


@dataclass(slots=True, eq=False)
class _Turn:
    """A follow-up's place in the schedule. One with `every` recurs, and may send nothing."""

    follow_up: FollowUp | None
    due: float
    every: float = 0
    give_up_at: float = 0


class FollowUps:
    """One thread renews every lease, and tries again what found the service away."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._pending: set[_Turn] = set()
        self._changed = threading.Condition()
        self._wakes_at: float | None = None  # It is None while there is no thread.

    def start(self, follow_up: FollowUp, done: Done) -> None:
        """Make a call now. `done` hears of the first attempt, as false if the service was away."""
        turn = _Turn(follow_up, 0, give_up_at=monotonic() + follow_up.patience)

        def finish(result: bool | Exception) -> None:
            self._finish(turn, follow_up, result)
            done(False if isinstance(result, Unavailable) else result)

        self._transport.start(follow_up.method, follow_up.request, _is_found, finish)

    def renew(self, lease: str, length: float) -> Standby:
        """Renew a lease until the standby ends."""
        request = pb.LeaseRequest(lease=lease).SerializeToString()
        return self.stand_by(FollowUp("Renew", request), length / 3)

    def stand_by(self, meanwhile: FollowUp | None = None, every: float = _IDLE_TURN) -> Standby:
        turn = _Turn(meanwhile, monotonic() + every, every)
        self._schedule(turn)
        return Standby(self, turn)

    def _cancel(self, turn: _Turn) -> None:
        with self._changed:
            self._pending.discard(turn)

    def _make_last(self, turn: _Turn, follow_up: FollowUp | None) -> None:
        with self._changed:
            turn.follow_up, turn.every, turn.due = follow_up, 0, 0
            turn.give_up_at = monotonic() + (follow_up.patience if follow_up else 0)
            if self._wakes_at is not None:
                self._wakes_at = 0
                self._changed.notify()

    def _finish(self, turn: _Turn, follow_up: FollowUp, result: bool | Exception) -> None:
        if follow_up.on_success and not isinstance(result, Exception):
            follow_up.on_success()
        is_away, retry_at = isinstance(result, Unavailable), monotonic() + RETRY_PAUSE
        with self._changed:
            if follow_up is not turn.follow_up:  # A release has replaced this renewal.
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
                threading.Thread(
                    target=self._run, name="ratekeeper-follow-ups", daemon=True
                ).start()
            elif turn.due < self._wakes_at:
                self._wakes_at = turn.due
                self._changed.notify()

    def _run(self) -> None:
        while (due := self._wait()) is not None:
            for turn, follow_up in due:
                finish = partial(self._finish, turn, follow_up)
                self._transport.start(follow_up.method, follow_up.request, _is_found, finish)

    def _wait(self) -> list[tuple[_Turn, FollowUp]] | None:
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
            return [(turn, turn.follow_up) for turn in due if turn.follow_up]

    def close(self) -> None:
        """Close the transport. If follow-ups still need it, it closes when it is freed."""
        with self._changed:
            is_needed = bool(self._pending)
        if not is_needed:
            self._transport.close()


class Standby:
    """A place in the schedule that is kept for a hold's last follow-up, if it has one."""

    def __init__(self, follow_ups: FollowUps, turn: _Turn) -> None:
        self._follow_ups, self._turn = follow_ups, turn

    def finish(self, follow_up: FollowUp | None, done: Done) -> None:
        """Give the place up, and make the call now."""
        self._follow_ups._cancel(self._turn)
        if follow_up:
            self._follow_ups.start(follow_up, done)
        else:
            done(False)

    def leave(self, follow_up: FollowUp | None) -> None:
        """Leave the call to the thread.

        This is safe within the garbage collector: it neither calls gRPC nor resizes the schedule.
        """
        self._follow_ups._make_last(self._turn, follow_up)
