"""Waits until one call may go, and makes everyone wait when its vendor says so."""

import logging
from contextlib import AsyncExitStack
from math import inf
from time import monotonic
from typing import Final

from ratekeeper._base import pause_before_retry
from ratekeeper._codec import pairs_of
from ratekeeper._types import Attributes, ConfigurationError, Decision, RateLimited, Reason
from ratekeeper._vendors.limits import Stages
from ratekeeper._vendors.lines import lines_of
from ratekeeper._vendors.waiting import Awaiting, Blocking

log = logging.getLogger("ratekeeper")

LONGEST_SLEEP: Final = 5.0  # A waiter asks again this often, since an operator may end a pause.
# Waiters that were refused until the same moment come back over this many seconds, oldest first.
MIN_SPREAD: Final = 0.05
MAX_SPREAD: Final = 0.25


class Turns:
    """The turns of one call: one for its first try, and one for each retry."""

    def __init__(
        self,
        waiter: Blocking | Awaiting,
        attributes: Attributes,
        stages: Stages,
        max_wait: float,
        jitter: float,
    ) -> None:
        self._waiter, self._attributes, self._stages = waiter, attributes, stages
        self._lines = lines_of(waiter.client)
        self._line = self._lines.get((frozenset(pairs_of(attributes)), stages))
        self._may_be_late_by = jitter or inf
        self._refused_at = inf
        self._give_up_at = monotonic() + max_wait

    @property
    def time_left(self) -> float:
        return max(self._give_up_at - monotonic(), 0)

    async def take(self, slots: AsyncExitStack) -> bool:
        """Wait for a turn, and return whether it put any in `slots`. Raises RateLimited."""
        with self._line.place() as place:
            if not place.done():
                await self._waiter.wait_for(place, self.time_left)
            if not place.done():
                raise RateLimited(Decision(False, Reason.TOO_LATE, retry_after=1.0))
            if (courtesy := self._line.yields_until - monotonic()) > 0:
                await self._waiter.sleep(min(courtesy, self.time_left))
            while not (decision := await self._try(slots)):
                await slots.aclose()
                await self._waiter.sleep(self._time_to_next_try(decision))
            if decision.remaining == 0:
                self._yield_to_others(decision)
                if decision._lease:
                    slots.callback(self._yield_to_others, decision)
            return decision._lease is not None

    async def _try(self, slots: AsyncExitStack) -> Decision:
        waiter, attributes, (to_join, at_turn) = self._waiter, self._attributes, self._stages
        if (refusal := self._own_pause(False)) is not None:
            return refusal
        asked_at = monotonic()
        try:
            decision = await waiter.hold(slots, attributes, to_join, self.time_left)
        except RateLimited as refused:
            return refused.decision
        is_degraded = decision.degraded
        if decision.delay:
            look = await waiter.check(attributes, 0, to_join)
            if look.reason is Reason.BANNED:
                return look
            is_degraded = look.degraded
            if monotonic() - asked_at - decision.delay > self._may_be_late_by:
                # A process that has stalled would crowd the calls after it. It loses only one
                # turn, so that a distant service cannot keep it from ever going.
                self._may_be_late_by = inf
                return Decision(False, Reason.RATE)
        if (refusal := self._own_pause(is_degraded)) is not None:
            return refusal
        if at_turn and not (counted := await waiter.check(attributes, 1, at_turn)):
            return counted
        return decision

    def _own_pause(self, is_degraded: bool) -> Decision | None:
        """Return the refusal for a pause of this process that the service cannot vouch for."""
        line = self._line
        left = (line.paused_until if is_degraded else line.unshared_until) - monotonic()
        return Decision(False, Reason.BANNED, True, retry_after=left) if left > 0 else None

    def _time_to_next_try(self, refusal: Decision) -> float:
        seconds, now = pause_before_retry(refusal, self._give_up_at), monotonic()
        self._refused_at = min(self._refused_at, now)
        if seconds > LONGEST_SLEEP + MAX_SPREAD:
            return LONGEST_SLEEP
        spread, age = _spread(refusal), now + seconds - self._refused_at
        # The extra wait halves over about ten turns, so ages that differ by one stay apart.
        return min(seconds + spread / (1 + age / (20 * spread)), self.time_left)

    def _yield_to_others(self, decision: Decision) -> None:
        """Having had the last place, stand back: a next call would beat every waiter to it."""
        self._line.yields_until = self._lines.keep(self._line, _spread(decision))

    async def pause(self, seconds: float) -> None:
        """Pause every process or, if the service cannot be told, this one."""
        line = self._line
        until = self._lines.keep(line, seconds)
        line.paused_until = max(line.paused_until, until)
        try:
            if await self._waiter.pause(self._attributes, seconds, self._stages.every):
                return
        except ConfigurationError as error:  # To raise it would lose the vendor's response.
            log.warning("only this process pauses for a vendor: %s", error)
        line.unshared_until = max(line.unshared_until, until)


def _spread(decision: Decision) -> float:
    if decision.reason is Reason.BANNED:
        return MAX_SPREAD
    count, period_ms = decision._rate
    half_a_turn = period_ms / 2000 / max(count, 1)
    return min(max(half_a_turn, MIN_SPREAD), MAX_SPREAD)
