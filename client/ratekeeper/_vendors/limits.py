"""Turns the limits that a vendor publishes into limits that keep its callers within them."""

import re
from dataclasses import replace
from math import ceil
from typing import Final, NamedTuple

from ratekeeper._codec import first_and_others
from ratekeeper._types import Limit, Limits
from ratekeeper.shared.pacing import QUEUE_LENGTH

_COUNT: Final = re.compile(r"[0-9]*\.?[0-9]+")
_SEPARATORS: Final = re.compile(r"[,_'\s]")


class Stages(NamedTuple):
    """The limits that a call meets. Those that are None stand for the domain's rules."""

    to_join: tuple[Limit, ...] | None
    # A window that counted a call as it joined a queue would forget it too early.
    at_turn: tuple[Limit, ...] = ()

    @property
    def every(self) -> tuple[Limit, ...] | None:
        return self.to_join and self.to_join + self.at_turn


def stages_of(stated: Limits | None, jitter: float) -> Stages:
    """Make the shortest plain rate an even pace, and the other plain ones sliding windows.

    The rate with the least count is the shortest, since a longer period with a lesser count would
    leave it nothing to do. An even pace for a daily quota too would hold every call up for nothing.
    """
    if stated is None:
        return Stages(None)
    first_and_others({}, stated)  # This raises for what is no list of limits.
    limits = [stated] if isinstance(stated, Limit) else list(stated)
    rates = [each for each in limits if each.rate and not each.shadow]
    shortest = min(rates, key=_count, default=None)
    limits = [_kept(each, each == shortest, jitter) for each in limits]
    if not any(map(_is_queue, limits)):
        return Stages(tuple(limits))
    at_turn = tuple(each for each in limits if each.rate and not _is_queue(each))
    return Stages(tuple(each for each in limits if each not in at_turn), at_turn)


def _is_queue(limit: Limit) -> bool:
    return limit.algorithm == "leaky_bucket"


def _count(limit: Limit) -> float:
    found = _COUNT.match(_SEPARATORS.sub("", limit.rate))
    return float(found[0]) if found else 0  # The service says what is wrong with a bad rate.


def _kept(limit: Limit, is_pace: bool, jitter: float) -> Limit:
    rate = limit.rate.strip()
    if limit.algorithm or limit.burst is not None or not (_count(limit) and rate[-1].isalpha()):
        return limit
    # The parts of a period add up, so `60/m 250ms` is 60 in 60.25 seconds.
    longer = f"{rate} {ceil(jitter * 1000)}ms" if jitter else rate
    limit = replace(limit, rate=longer, name=limit.name or limit.rate)
    if is_pace:
        return replace(limit, algorithm="leaky_bucket", burst=QUEUE_LENGTH)
    return replace(limit, algorithm="sliding_window")
