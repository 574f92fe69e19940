"""What is known of each descriptor: its encoded form, and an answer that may be repeated."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from typing import Final, NamedTuple

from ratekeeper._codec import Pairs, encode_attributes
from ratekeeper._costs import Price, is_at_least
from ratekeeper._types import Decision, OtherLimit, Reason

TRUSTED_FOR: Final = 1.0  # This is short, so that a reload, a reset or a refund shows quickly.
DENIED_FOR: Final = 2 * TRUSTED_FOR  # A denial outlasts its repeats, to meet an outage after them.
MAX_BYTES: Final = 8 << 20
_ENTRY_BYTES: Final = 700  # An entry with an answer takes about this much beside its text.


class _Answer(NamedTuple):
    decision: Decision
    cost: Price
    received_at: float
    trusted_until: float
    # The answer holds until then unless something changes it. An outage relies on that.
    true_until: float


class Entry:
    """What the client remembers of one caller."""

    # Threads share an entry, so `answer` is read once and replaced whole.
    __slots__ = ("answer", "encoded")

    def __init__(self, encoded: bytes) -> None:
        self.encoded = encoded
        self.answer: _Answer | None = None

    def recent(self, cost: Price, now: float) -> Decision | None:
        answer = self.answer
        if (
            answer
            and now < answer.trusted_until
            and (cost == answer.cost or answer.decision.allowed)
        ):
            return _aged(answer, now)
        return None

    def standing_refusal(self, cost: Price, now: float) -> Decision | None:
        """Return the known refusal that still holds, for a check that got no verdict."""
        answer = self.answer
        if not answer or now >= answer.true_until or not is_at_least(cost, answer.cost):
            return None
        if answer.decision.reason is Reason.DENIED:  # It lasts while its caller keeps trying.
            self.answer = answer._replace(true_until=now + DENIED_FOR)
        return _aged(answer, now)

    def forget_refusal(self) -> None:
        """Note a settlement or a report, which may have made room."""
        answer = self.answer
        if answer and answer.decision.reason is Reason.RATE:
            self.answer = None

    def forget_denial(self) -> None:
        """Note an answer without a verdict. The access list needs no Redis, so it has let us by."""
        answer = self.answer
        if answer and answer.decision.reason is Reason.DENIED:
            self.answer = None

    def learn(
        self, decision: Decision, cost: Price, sent_at: float, now: float, is_counted: bool
    ) -> None:
        """Note a verdict. If the service counts refusals, each one must still be sent to it."""
        reason = decision.reason
        if reason is _WITHIN_LIMITS or reason is _CONCURRENCY:
            self.answer = None
            return
        known = self.answer
        if reason is Reason.TOO_LATE or (known and _says_more(known, decision, cost, now)):
            return  # Whether a turn comes too late says nothing about other callers.
        trusted_until = sent_at + TRUSTED_FOR
        if decision.allowed:
            true_until = 0.0
        else:
            true_until = sent_at + _lifetime(decision)
            trusted_until = 0 if is_counted else min(trusted_until, true_until)
        self.answer = _Answer(replace(decision), cost, now, trusted_until, true_until)


# Reading an enum's member is slow.
_WITHIN_LIMITS: Final = Reason.WITHIN_LIMITS
_CONCURRENCY: Final = Reason.CONCURRENCY
_TIMED: Final = Reason.RATE, Reason.BANNED


def _lifetime(refusal: Decision) -> float:
    """Return how long a refusal may stand in for a verdict.

    One that names no end, such as an operator's block, may end at any moment. If it were kept for
    long, it would come back in an outage.
    """
    if refusal.reason in _TIMED:
        return refusal.retry_after
    return DENIED_FOR if refusal.reason is Reason.DENIED else TRUSTED_FOR


def _says_more(known: _Answer, decision: Decision, cost: Price, now: float) -> bool:
    """Return whether a known refusal of a smaller cost still stands after this decision."""
    if decision.allowed or cost == known.cost or not is_at_least(cost, known.cost):
        return False
    # If a larger cost could pass before the known refusal ends, that one has been lifted.
    is_lifted = decision.reason in _TIMED and now + decision.retry_after < known.true_until
    return now < known.true_until and not is_lifted


def _aged(answer: _Answer, now: float) -> Decision:
    old, age = answer.decision, now - answer.received_at
    retry_after = old.retry_after - age if old.reason in _TIMED else old.retry_after
    reset_after = old.reset_after - age if old.reset_after > age else 0.0
    # By position, which is faster.
    return Decision(
        old.allowed,
        old.reason,
        False,  # degraded
        old.limit,
        old.remaining,
        retry_after,
        reset_after,
        0.0,  # delay
        old.would_refuse,
        old.response,
        old._rate,
        old._others and tuple([_aged_other(each, age) for each in old._others]),
        old._hides_limits,
    )


def _aged_other(other: OtherLimit, age: float) -> OtherLimit:
    return other._replace(refill_after=max(other.refill_after - age, 0))


class Cache:
    """Remembers recent callers, within a bound in bytes."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def entry(self, pairs: Pairs, limit: Hashable, more: bytes = b"") -> Entry:
        """Find a caller. `more` has the check's other encoded fields that decide its answer."""
        key = pairs, limit, more
        entry = self._entries.get(key)
        if entry is None:
            entry = Entry(encode_attributes(pairs) + more)
            with self._lock:
                if self._entries.setdefault(key, entry) is entry:
                    self._bytes += _size(entry)
                while self._bytes > MAX_BYTES:
                    self._bytes -= _size(self._entries.popitem(last=False)[1])
        return entry

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


def _size(entry: Entry) -> int:
    return _ENTRY_BYTES + 4 * len(entry.encoded)
