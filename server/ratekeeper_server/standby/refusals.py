"""Remembers whom the shared Redis has lately refused, so that the standby refuses them too.

A worker keeps these in its own memory while Redis answers. In an outage it copies them to the
standby, where all the instance's workers see them, and afterwards it takes them out again. Other
workers would miss them in an outage's first moment, so those get short-lived copies ahead.
"""

from collections import OrderedDict
from itertools import islice
from math import ceil, inf
from time import monotonic
from typing import Final

from ratekeeper_server.charges import (
    CLEAR,
    FORCE,
    NEVER,
    OVER,
    TAKE,
    Charge,
    Charges,
    Outcome,
    by_column,
)
from ratekeeper_server.engine import Backend, Job
from ratekeeper_server.model import SECOND_US, Algorithm, Limit, LimitName
from ratekeeper_server.standby.shares import refusal_of
from ratekeeper_server.store.script import Script

LATELY_SECONDS: Final = 600  # An older refusal may well have been lifted by a reset or a refund.
MAX_BYTES: Final = 4 << 20
_ENTRY_BYTES: Final = 300
_SHORTEST_US: Final = 2 * SECOND_US  # Shorter refusals would only crowd the others out.
_AT_ONCE: Final = 100
_SHARED_FOR_SECONDS: Final = 60  # After this, a further refusal renews the other workers' copy.

type _Bucket = tuple[Limit, bytes]
type _Times = tuple[float, float, float]
"""These are the times at which a refusal was last seen, ends, and was last shared."""


class Refusals:
    """The spent and banned buckets that one worker knows of, within a bound in bytes."""

    def __init__(self, script: Script, standby: Backend, has_other_workers: bool) -> None:
        self._most_shared = self._shares_left = _AT_ONCE if has_other_workers else 0
        self._script, self._standby = script, standby
        self._noted = OrderedDict[_Bucket, _Times]()
        self._copied: dict[_Bucket, _Times] = {}
        self._bytes = 0

    def note(self, charges: Charges, outcomes: list[Outcome]) -> None:
        """Take note of a request that the shared Redis has refused."""
        plan, subjects, _ = charges
        for at in plan.local:
            flags, left, wait_us, _, _ = outcomes[at]
            limit = plan.limits[at]
            is_spent = flags & (OVER | NEVER) == OVER and left < limit.unit
            if is_spent and wait_us >= _SHORTEST_US and limit.algorithm is not Algorithm.semaphore:
                bucket, now, seconds = (limit, subjects[at]), monotonic(), wait_us / SECOND_US
                _, ends_at, shared_at = self._noted.get(bucket, (0, 0, -inf))
                if self._shares_left and (now > shared_at + _SHARED_FOR_SECONDS or now > ends_at):
                    self._shares_left, shared_at = self._shares_left - 1, now
                    self._submit(self._marking(bucket, min(seconds, LATELY_SECONDS)))
                self._keep(bucket, (now, now + seconds, shared_at))

    def start_turn(self) -> None:
        """Allow a few more refusals to be shared, so that a flood of them costs little."""
        self._shares_left = self._most_shared

    def _keep(self, bucket: _Bucket, times: _Times) -> None:
        if bucket not in self._noted:
            self._bytes += _ENTRY_BYTES + len(bucket[1])
        self._noted[bucket] = times
        while self._bytes > MAX_BYTES:
            self._take(next(iter(self._noted)))

    def _take(self, bucket: _Bucket) -> _Times:
        self._bytes -= _ENTRY_BYTES + len(bucket[1])
        return self._noted.pop(bucket)

    def copy(self, buckets: list[_Bucket]) -> None:
        """Tell the standby of any refusals of these buckets, ahead of the checks that follow."""
        charges: list[Charge] = []
        now = monotonic()
        for bucket in filter(self._noted.__contains__, buckets):
            seen_at, ends_at, _ = self._take(bucket)
            if seen_at > now - LATELY_SECONDS and ends_at > now:
                self._copied[bucket] = seen_at, ends_at, -inf
                charges += self._marking(bucket, ends_at - now)
        self._submit(charges)

    def copy_some(self) -> None:
        """Copy a few, the newest first, for the workers that have not met those callers."""
        self.copy(list(islice(reversed(self._noted), _AT_ONCE)))

    def withdraw_some(self) -> None:
        """Take a few out of the standby, since the shared Redis may lift them unseen."""
        charges: list[Charge] = []
        for bucket in list(islice(self._copied, _AT_ONCE)):
            times = self._copied.pop(bucket)
            self._keep(bucket, self._noted.get(bucket, times))
            charges.append((*self._marker(bucket), 0, CLEAR))
        self._submit(charges)

    def forget(self, name: LimitName, digest: bytes) -> None:
        """Drop the refusals of the bucket that has this digest."""
        for bucket in [each for each in (*self._noted, *self._copied) if each[0].full_name == name]:
            if self._marker(bucket)[1] == digest:
                self._submit(self._marking(bucket, 0))
                self._copied.pop(bucket, None)
                if bucket in self._noted:
                    self._take(bucket)

    def _marking(self, bucket: _Bucket, seconds: float) -> list[Charge]:
        marker, digest = self._marker(bucket)
        # The first charge keeps two workers' copies from adding up.
        return [(marker, digest, 0, CLEAR), (marker, digest, ceil(seconds * 1000), FORCE)]

    def _marker(self, bucket: _Bucket) -> _Bucket:
        limit, subject = bucket
        [digest] = self._script.digests(by_column([(limit, subject, 0, TAKE)]))
        return refusal_of(limit), digest

    def _submit(self, charges: list[Charge]) -> None:
        if charges:
            self._standby.submit(Job(by_column(charges)))
