"""The Lua script, and the layout of its arguments and reply (see lua/driver.lua)."""

import hashlib
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from itertools import count
from math import inf
from typing import Final, NamedTuple, Protocol

from ratekeeper_server.charges import (
    ABANDON,
    CONFIRM,
    FORCE,
    PAUSE,
    RELEASE,
    TAKE,
    UNDO,
    Charge,
    Charges,
    Outcome,
    Plan,
    by_column,
)
from ratekeeper_server.memo import KEYS, PLANS, Memo
from ratekeeper_server.model import SECOND_US, Algorithm, Limit, LimitName
from ratekeeper_server.store.calendar import boundaries
from ratekeeper_server.store.keys import DIGEST_SIZE, Keys, digest_in, key_name
from ratekeeper_server.store.leases import new_claim


def _function(name: str) -> str:
    source = files("ratekeeper_server").joinpath("lua", f"{name}.lua").read_text("utf-8")
    return f"function(...)\n{source}end"


def _assemble(start: str) -> bytes:
    """Join the Lua files into one script, in which each is a function."""
    names = {each.value.decode(): each.name for each in Algorithm}
    names |= {name: name for name in ("shared", "extras", "layers")}
    # A table of them would make a closure of every file in every call.
    choices = "".join(
        f"if name == '{key}' then return {_function(n)} end\n" for key, n in names.items()
    )
    sources = f"function(name)\n{choices}end"
    # With a shebang, a replica or a full Redis refuses the script before it starts, and so
    # can neither answer from stale counts nor stop halfway.
    return f"#!lua\nreturn ({_function(start)})({_function('driver')}, {sources})\n".encode()


def _sha(source: bytes) -> bytes:
    return hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()


SOURCE: Final = _assemble("live")
REPLAY_SOURCE: Final = _assemble("replay")
_SHA: Final = _sha(SOURCE)
_REPLAY_SHA: Final = _sha(REPLAY_SOURCE)

_LIMIT: Final = struct.Struct("<ddBcBdd")
_DOUBLE: Final = struct.Struct("<d")
_OUTCOME: Final = struct.Struct("<5q")
# Reading an enum's member is slow.
_SEMAPHORE: Final = Algorithm.semaphore
_LEAKY_BUCKET: Final = Algorithm.leaky_bucket
_PROBE: Final = Limit(counter=b"", algorithm=Algorithm.receipt, size=1)

Command = tuple[bytes, ...]
type Closed = frozenset[LimitName]
"""The limits of these names make no new keys (see engine/room.py)."""
_NONE_CLOSED: Final[Closed] = frozenset()


class Request(Protocol):
    """What the script needs to know of one request."""

    charges: Charges
    lease_us: int  # It applies to the limits that state none.
    max_delay_us: float  # A leaky bucket may make the request wait this long.
    taken_us: Sequence[int]  # For each charge that is an UNDO, the cost was taken then.
    claims: list[bytes] | None  # `Script` sets these: the slots that the request asks for.


@dataclass
class PlainRequest:
    """A request that is sent without the engine."""

    charges: Charges
    lease_us: int = 60 * SECOND_US
    max_delay_us: float = inf
    taken_us: Sequence[int] = ()
    claims: list[bytes] | None = None


type _Namer = tuple[hashlib.blake2b | None, list[bytes], bytes, Memo[bytes, bytes]]
"""A namer has a limit's hash, the starts of its keys, the key of the empty subject, and those of
its frequent subjects.

There is no hash if the subject starts with its key's digest, as a claim does.
"""


class _Prepared(NamedTuple):
    """What follows from a plan alone."""

    packed: bytes  # It is empty if it depends on the time.
    namers: list[_Namer]
    with_extras: list[int]  # These charges need more than their key (see lua/extras.lua).


class _Call:
    """The arguments of one script call, while they are gathered."""

    __slots__ = ("arguments", "keys", "numbers")

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self.numbers: list[int] = []
        self.arguments: list[bytes] = []  # These are the plans and notes, from ARGV[2] on.

    def add_note(self, note: bytes) -> None:
        self.arguments.append(note)
        self.numbers.append(len(self.arguments) + 1)

    def command(self, sha: bytes) -> Command:
        requests = struct.pack(f"<{len(self.numbers)}d", *self.numbers)
        return (b"EVALSHA", sha, b"%d" % len(self.keys), *self.keys, requests, *self.arguments)


class Script:
    """Turns requests into calls of the script."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._prepared = Memo[Plan, _Prepared](PLANS)
        self._namer = lru_cache(maxsize=16_384)(self._new_namer)

    def command(self, batch: Iterable[Request], closed: Closed = _NONE_CLOSED) -> Command:
        """Return the command that decides these requests."""
        call = _Call()
        self._add(call, batch, {}, time.time(), closed)
        return call.command(_SHA)

    def replay_command(self, runs: Mapping[int, Iterable[Request]], expiry_base_us: int) -> Command:
        """As `command`, for REPLAY_SOURCE. The requests are by their times, all within an hour."""
        call, places, ends = _Call(), dict[Plan, tuple[int, _Prepared]](), [expiry_base_us]
        for time_us, batch in runs.items():
            self._add(call, batch, places, time_us / SECOND_US)
            ends += time_us, len(call.keys), _DOUBLE.size * len(call.numbers)
        call.arguments.append(struct.pack(f"<{len(ends)}d", *ends))
        return call.command(_REPLAY_SHA)

    def probe(self, tag: int) -> Command:
        """Return a call that changes nothing, but needs the right to a key."""
        return self.command([PlainRequest(by_column([self.moved_to((_PROBE, b"", 0, TAKE), tag)]))])

    def counter_keys(self, charges: Charges) -> list[bytes]:
        """Return the key of each charge's limit, without any layer's ending."""
        plan, subjects, _ = charges
        prepared = self._prepared.get(plan) or self._prepare(plan)
        keys: list[bytes] = []
        _add_keys(keys, prepared.namers, subjects)
        return keys

    def digests(self, charges: Charges) -> list[bytes]:
        """Return the digest in each charge's key, which names its bucket without any values."""
        return list(map(digest_in, self.counter_keys(charges)))

    def tags(self, charges: Charges) -> list[int]:
        return list(map(self.keys.tag, self.counter_keys(charges)))

    def moved_to(self, charge: Charge, tag: int) -> Charge:
        """Return a receipt's charge under a subject of that tag. It is always the same one."""
        limit, subject, cost, action = charge
        subject = hashlib.blake2b(subject).digest()
        tries = (b"%b%d" % (subject, salt) for salt in count())
        moved = next(each for each in tries if self.keys.tag(self.keys.counter(limit, each)) == tag)
        return limit, moved, cost, action

    def _new_namer(self, limit: Limit, is_hashed: bool) -> _Namer:
        hasher = None if is_hashed else self.keys.hasher(limit)
        return hasher, self.keys.heads[limit.algorithm], self.keys.counter(limit, b""), Memo(KEYS)

    def _prepare(self, plan: Plan) -> _Prepared:
        namers: list[_Namer] = []
        with_extras, has_calendar = [], False
        for position, (limit, action) in enumerate(zip(plan.limits, plan.actions, strict=True)):
            namers.append(self._namer(limit, action >= RELEASE or limit.is_hashed))
            has_note = action == UNDO or limit.algorithm in (_SEMAPHORE, _LEAKY_BUCKET)
            if has_note or limit.has_ban_key or limit.beneath:
                with_extras.append(position)
            has_calendar = has_calendar or bool(limit.calendar or limit.beneath)
        prepared = _Prepared(
            b"" if has_calendar else _pack(plan, 0, _NONE_CLOSED), namers, with_extras
        )
        return self._prepared.keep(plan, prepared, 300 + 80 * len(namers))

    def _add(
        self,
        call: _Call,
        batch: Iterable[Request],
        places: dict[Plan, tuple[int, _Prepared]],
        now: float,
        closed: Closed = _NONE_CLOSED,
    ) -> None:
        """`places` has the plans that are in the call already, with their places in ARGV."""
        keys, numbers = call.keys, call.numbers
        last_plan = None
        for request in batch:
            plan, subjects, costs = request.charges
            if plan is not last_plan:
                if plan not in places:
                    prepared = self._prepared.get(plan) or self._prepare(plan)
                    packed = b"" if closed else prepared.packed
                    call.arguments.append(packed or _pack_for_hour(plan, int(now // 3600), closed))
                    places[plan] = len(call.arguments) + 1, prepared
                place, (_, namers, with_extras) = places[plan]
                last_plan = plan
            _add_keys(keys, namers, subjects)
            numbers.append(place)
            numbers += costs
            if with_extras:
                self._add_extras(call, request, with_extras)

    def _add_extras(self, call: _Call, request: Request, positions: list[int]) -> None:
        plan, subjects, costs = request.charges
        keys = call.keys
        first = len(keys) - len(subjects)
        for position in positions:
            limit, action, key = (
                plan.limits[position],
                plan.actions[position],
                keys[first + position],
            )
            if limit.has_ban_key and action in (TAKE, FORCE, CONFIRM, ABANDON, PAUSE):
                keys.append(self.keys.ban(limit, key))
                if lengths := limit.growing_bans_us:
                    call.add_note(struct.pack(f"<{len(lengths)}d", *lengths))
            if limit.beneath:
                keys[first + position] += limit.layer
                keys += [key + lower.layer for lower in limit.beneath]
            if action >= RELEASE:
                call.add_note(subjects[position][DIGEST_SIZE:])
            elif limit.algorithm is _LEAKY_BUCKET:
                call.add_note(_DOUBLE.pack(request.max_delay_us))
            elif limit.algorithm is _SEMAPHORE:
                slots, lease_us = costs[position], limit.lease_us or request.lease_us
                claim = new_claim(digest_in(key), slots, lease_us, limit)
                call.add_note(claim[DIGEST_SIZE:])
                if slots and action == TAKE:
                    request.claims = [*(request.claims or ()), claim]
            if action == UNDO:
                call.add_note(_DOUBLE.pack(request.taken_us[position]))


def _add_keys(keys: list[bytes], namers: list[_Namer], subjects: Sequence[bytes]) -> None:
    position = -1
    for subject in subjects:
        position += 1  # `enumerate` would add a tenth to this loop's time.
        hasher, heads, shared_key, known = namers[position]
        if not subject:
            key = shared_key
        elif hasher is None:
            key = key_name(heads, subject[:DIGEST_SIZE])
        elif not (key := known.get(subject, b"")):
            hasher = hasher.copy()
            hasher.update(subject)
            key = key_name(heads, hasher.digest())
            known.keep(subject, key, 150 + len(subject) + len(key))
        keys.append(key)


_packed_by_hour: Final = Memo[tuple[Plan, int, Closed], bytes](PLANS)


def _pack_for_hour(plan: Plan, hour: int, closed: Closed) -> bytes:
    if packed := _packed_by_hour.get((plan, hour, closed)):
        return packed
    packed = _pack(plan, hour, closed)
    return _packed_by_hour.keep((plan, hour, closed), packed, 200 + len(packed))


def _pack(plan: Plan, hour: int, closed: Closed) -> bytes:
    """Pack a plan, with its calendars' windows around this hour of Unix time."""
    parts = []
    for limit, action in zip(plan.limits, plan.actions, strict=True):
        packed = _pack_limit(limit, hour, limit.full_name in closed)
        parts.append(b"%c%b%c" % (action, packed, len(limit.beneath)))
        parts += [_pack_limit(lower, hour) for lower in limit.beneath]
    return b"".join(parts)


def _pack_limit(limit: Limit, hour: int, is_closed: bool = False) -> bytes:
    flags = limit.count_denied | limit.shadow << 1 | limit.quota << 2 | limit.peer << 3
    flags |= limit.provisional << 4 | bool(limit.layer) << 5 | bool(limit.growing_bans_us) << 6
    role = limit.follows | limit.read_only << 1 | limit.has_cases << 2 | limit.has_start_day << 3
    role |= limit.pausable << 4 | limit.on_standby << 5 | is_closed << 6
    letter = limit.algorithm.value
    packed = _LIMIT.pack(
        limit.size, limit.block_us, flags, letter, role, limit.count, limit.period_us
    )
    if limit.calendar:
        packed += boundaries(limit.calendar, hour)
    elif limit.algorithm in (Algorithm.token_bucket, _LEAKY_BUCKET) or limit.follows:
        packed += _DOUBLE.pack(limit.size + limit.reserved)
    return b"%c%b" % (len(packed), packed)


def outcomes(reply: bytes) -> list[Outcome]:
    """Return one for each charge of the batch. A last one starts with Redis's time, if live."""
    return list(_OUTCOME.iter_unpack(reply))
