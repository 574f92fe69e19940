"""What a `hold` owes the service when its block ends."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial

from ratekeeper._base import Check
from ratekeeper._costs import Price, nothing_of, price_of
from ratekeeper._follow_ups import Done, FollowUp, Standby, release, settlement
from ratekeeper._types import Decision, RateLimited

log = logging.getLogger("ratekeeper")

type Start = Callable[[Done], object]


def owes_nothing(decision: Decision) -> bool:
    """Return whether a request has passed with no slot, estimate or delay, and so needs no Hold."""
    return (
        decision.allowed and decision._receipt is None and not (decision._lease or decision.delay)
    )


class Hold:
    """Renews an allowed request's slots, and finally releases them and settles its estimate."""

    def __init__(self, check: Check | Decision, decision: Decision) -> None:
        """Raises RateLimited if the decision is a refusal."""
        if not decision.allowed:
            raise RateLimited(decision)
        self._decision, self._pid = decision, os.getpid()
        self._renewal: Standby | None = None
        self._estimate: Standby | None = None
        self._unbegun: Price | None = None  # Until the block begins, this settles the estimate.
        if decision._receipt is not None:
            decision._used = {}
        if isinstance(check, Check):
            if decision._lease:
                self._renewal = check.session.follow_ups.renew(*decision._lease)
            if decision._receipt:
                self._estimate = check.session.follow_ups.stand_by()
                self._unbegun = nothing_of(check.cost)

    def begin(self) -> Decision:
        """Note that the work starts. From now on the estimate stands, unless it is replaced."""
        self._unbegun = None
        return self._decision

    def end(self) -> list[Start]:
        """Return a function to start each last call. Start them all before waiting for any."""
        return [
            partial(_start, standby, follow_up) for standby, follow_up in self._last_follow_ups()
        ]

    def abandon(self) -> None:
        """End without a call or a wait, for a generator or a task that may be being collected."""
        for standby, follow_up in self._last_follow_ups():
            standby.leave(follow_up)

    def _last_follow_ups(self) -> list[tuple[Standby, FollowUp | None]]:
        decision, renewal, estimate = self._decision, self._renewal, self._estimate
        used, decision._used, self._renewal, self._estimate = decision._used, None, None, None
        # The slots are not a forked child's, and no thread can start while Python stops.
        if os.getpid() != self._pid or sys.is_finalizing():
            return []
        follow_ups: list[tuple[Standby, FollowUp | None]] = []
        if estimate:
            price = price_of(used) if used else self._unbegun
            follow_ups.append((estimate, None if price is None else settlement(decision, price)))
        if renewal and decision._lease:
            follow_ups.append((renewal, release(*decision._lease)))
        return follow_ups


def _start(standby: Standby, follow_up: FollowUp | None, done: Done) -> None:
    def finish(result: bool | Exception) -> None:
        if isinstance(result, Exception):  # To raise it would hide the block's own outcome.
            log.warning("the end of a hold was not recorded: %s", result)
        done(result)

    standby.finish(follow_up, finish)
