"""Compares the verdicts of an outage under `on_failure: local` with the bound in docs/outages.md.

No limit of the load refills within a run, so the whole run is one window.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from chaos.checker import Findings
from chaos.record import ADMITTED, REFUSED, Call, Key, Period

INSTANCES = 2


@dataclass(frozen=True)
class Outage:
    began: float  # Redis was well until then.
    away: Period  # Redis was certainly away in this time.
    keys: Collection[Key]  # These keys were on the server that went away.
    barred: Collection[Key] = ()  # Each instance had refused these, as spent or banned.
    give_back_seconds: float | None = None  # On a cluster, a refusal takes for this long.


def instance_of(caller: int) -> int:
    """Return the instance to which one of the load's callers is connected."""
    return caller % INSTANCES


def check(calls: Sequence[Call], size: int, used: Mapping[Key, int], outage: Outage) -> Findings:
    """Judge calls, which are in the order of their answers, and the counts that Redis ends with."""
    found = Findings(violations=[*_wrong_answers(calls, outage)])
    record = _Record(calls, size, outage)
    for key, asked in record.by_key.items():
        passed = [call for call in asked if call.outcome == ADMITTED]
        if key in outage.barred:
            found.violations += (f"passed a refusal: {call}" for call in passed)
            continue
        admitted = len(passed)
        found.over_admitted += max(admitted - size, 0)
        found.lost += max(min(admitted, size) - used[key], 0)
        found.charged_unanswered += max(used[key] - admitted, 0)
        found.violations += record.excesses(key)
        # A count is read as at most the size, so only keys with room left can show a surplus.
        most = admitted + sum(map(record.may_have_left_a_count, asked))
        if used[key] < min(admitted, size):
            found.violations.append(f"lost counts: {key} admitted {admitted} and holds {used[key]}")
        elif used[key] > most:
            found.violations.append(f"overcharged: {key} holds {used[key]}, not {most} or less")
    found.violations += (
        f"refused with room left: {call}"
        for call in calls
        if call.outcome == REFUSED and not any(record.may_be_full(key, call) for key in call.keys)
    )
    return found


def _wrong_answers(calls: Sequence[Call], outage: Outage) -> Iterator[str]:
    """Find missing verdicts and wrong marks. The trial itself checks that the marks end in time."""
    for call in calls:
        needs_it = any(key in outage.keys for key in call.keys)
        is_within = outage.away.start <= call.sent and call.ended <= outage.away.end
        if call.has_failed:
            yield f"no verdict: {call}"
        elif needs_it and is_within and not call.is_degraded:
            yield f"not marked: {call}"
        elif call.is_degraded and (not needs_it or call.ended < outage.began):
            yield f"marked for no cause: {call}"


class _Record:
    """The calls of a run, by key."""

    def __init__(self, calls: Sequence[Call], size: int, outage: Outage) -> None:
        self._size, self._share, self._outage = size, max(size // INSTANCES, 1), outage
        self.by_key: dict[Key, list[Call]] = defaultdict(list)
        # A caller waits for each answer, so only its first degraded call can have reached Redis.
        first_degraded: dict[int, Call] = {}
        for call in calls:
            if call.is_degraded:
                first_degraded.setdefault(call.caller, call)
            for key in call.keys:
                self.by_key[key].append(call)
        self._lost_replies = set(first_degraded.values())

    def _standby_of(self, key: Key, call: Call) -> int | None:
        """Return the instance whose standby judged this key, or None if Redis did."""
        return instance_of(call.caller) if call.is_degraded and key in self._outage.keys else None

    def _takes_at(self, call: Call, moment: Period) -> bool:
        """Return whether a cluster's refusal may not yet have given back what it took."""
        seconds = self._outage.give_back_seconds
        if seconds is None or call.outcome != REFUSED or len(call.keys) == 1:
            return False
        return call.sent <= moment.end and call.ended + seconds >= moment.start

    def may_have_left_a_count(self, call: Call) -> bool:
        """Return whether the fault may have cut off the call's reply, or its giving back."""
        fault = Period(self._outage.began, self._outage.away.start)
        return call in self._lost_replies or self._takes_at(call, fault)

    def excesses(self, key: Key) -> Iterator[str]:
        """Hold Redis to the limit and each standby to its share, and so the key to their sum."""
        asked = self.by_key[key]
        admitted = [call for call in asked if call.outcome == ADMITTED]
        for standby, count in Counter(self._standby_of(key, call) for call in admitted).items():
            if standby is None and count > self._size:
                yield f"over-admitted: Redis admitted {count} for {key}"
            elif standby is not None and count > self._share:
                yield f"over its share: instance {standby} admitted {count} for {key}"
        # A refusal of several limits does not tell which of them was spent.
        refused_at: dict[int, float] = {}
        for call in asked:
            if call.outcome == REFUSED and len(call.keys) == 1 and not call.is_degraded:
                refused_at.setdefault(instance_of(call.caller), call.ended)
        for call in admitted:
            standby = self._standby_of(key, call)
            if standby in refused_at and refused_at[standby] < call.sent:
                yield f"passed a refusal: {call}"

    def may_be_full(self, key: Key, refused: Call) -> bool:
        """Return whether the key's limit, or the share that the call met, may have been spent."""
        during = Period(refused.sent, refused.ended)
        earlier = [call for call in self.by_key[key] if call.sent <= refused.ended]
        taken = [
            call
            for call in earlier
            if call is not refused and (call.outcome == ADMITTED or self._takes_at(call, during))
        ]
        in_all = len(taken) + sum(map(self.may_have_left_a_count, earlier))
        if key in self._outage.barred or in_all >= self._size:
            return True
        standby = self._standby_of(key, refused)
        on_standby = sum(self._standby_of(key, call) == standby for call in taken)
        return standby is not None and on_standby >= self._share
