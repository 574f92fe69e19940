"""The Lua script, and the layout of its arguments and reply (see lua/driver.lua)."""

import hashlib
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from itertools import count
from math import inf
from typing import Final, Protocol

from ratekeeper_server.model import RELEASE, SECOND_US, TAKE, Algorithm, Charge, Limit, Outcome
from ratekeeper_server.store.calendar import boundaries
from ratekeeper_server.store.keys import DIGEST_SIZE, TAGS, Keys, key_name
from ratekeeper_server.store.leases import new_hold


def _function(name: str) -> str:
    source = files("ratekeeper_server").joinpath("lua", f"{name}.lua").read_text("utf-8")
    return f"function(...)\n{source}end"


def _assemble() -> bytes:
    algorithms = ",\n".join(f"{each.value.decode()} = {_function(each.name)}" for each in Algorithm)
    # With a shebang, a replica or a full Redis refuses the script before it starts, and so
    # can neither answer from stale counts nor stop halfway.
    return (
        f"#!lua\nreturn ({_function('driver')})({_function('shared')}, {{\n{algorithms}}})\n"
    ).encode()


SOURCE: Final = _assemble()
SHA: Final = hashlib.sha1(SOURCE, usedforsecurity=False).hexdigest().encode()

_LIMIT: Final = struct.Struct("<ddBcdd")
_DOUBLE: Final = struct.Struct("<d")
# Reading an enum's member is slow.
_SEMAPHORE: Final = Algorithm.semaphore
_LEAKY_BUCKET: Final = Algorithm.leaky_bucket
_OUTCOME: Final = struct.Struct("<4q")


class Request(Protocol):
    charges: list[Charge]
    lease_us: int  # for limits that state none
    max_delay_us: float  # the longest that a leaky bucket may make it wait
    holds: list[bytes] | None  # set here: the slots that the request asks for


@dataclass
class PlainRequest:
    charges: list[Charge]
    lease_us: int = 60 * SECOND_US
    max_delay_us: float = inf
    holds: list[bytes] | None = None


_PROBE: Final = Limit(counter=b"", algorithm=Algorithm.receipt, size=1)

Command = tuple[bytes, ...]
# A limit's hash, the starts of its keys, and whether its charges need more than a key.
_Prepared = tuple[hashlib.blake2b, list[bytes], bool]


class Script:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self._prepared = lru_cache(maxsize=16_384)(self._prepare)

    def _prepare(self, limit: Limit) -> tuple[bytes, _Prepared]:
        flags = limit.count_denied | limit.shadow << 1 | limit.quota << 2 | limit.peer << 3
        algorithm = limit.algorithm
        packed = _LIMIT.pack(
            limit.size, limit.block_us, flags, algorithm.value, limit.count, limit.period_us
        )
        if algorithm in (Algorithm.token_bucket, _LEAKY_BUCKET):
            packed += _DOUBLE.pack(limit.size + limit.reserved)
        has_extras = bool(limit.block_us) or algorithm in (_SEMAPHORE, _LEAKY_BUCKET)
        return packed, (self.keys.hasher(limit), self.keys.heads[algorithm], has_extras)

    def digest(self, charge: Charge) -> bytes:
        """The hash in its key's name."""
        limit, subject, _, action = charge
        if action >= RELEASE:
            return subject[:DIGEST_SIZE]
        hasher = self._prepared(limit)[1][0].copy()
        hasher.update(subject)
        return hasher.digest()

    def tag(self, charge: Charge) -> int:
        """The number of its key's hash tag."""
        return self.digest(charge)[0] % len(TAGS)

    def _ban_key(self, limit: Limit, digest: bytes) -> bytes:
        # A ban placed in shadow must not be enforced when the limit later is.
        banned = digest[:-1] + bytes([digest[-1] ^ limit.shadow])
        return key_name(self.keys.heads[Algorithm.ban], banned)

    def keys_of(self, charge: Charge) -> tuple[bytes, bytes]:
        """Its counter's, and its ban's."""
        limit, digest = charge[0], self.digest(charge)
        return key_name(self.keys.heads[limit.algorithm], digest), self._ban_key(limit, digest)

    def moved_to(self, charge: Charge, tag: int) -> Charge:
        """The same charge under a subject of that tag; always the same one."""
        limit, subject, cost, action = charge
        subject = hashlib.blake2b(subject).digest()
        tries = ((limit, b"%b%d" % (subject, salt), cost, action) for salt in count())
        return next(each for each in tries if self.tag(each) == tag)

    def probe(self, tag: int) -> Command:
        """A call that changes nothing, but needs the right to a key."""
        return self.command([PlainRequest([self.moved_to((_PROBE, b"", 0, TAKE), tag)])])

    def command(self, batch: Sequence[Request], now_us: int | None = None) -> Command:
        """The command that decides these requests. A time is given only in tests and replay."""
        keys: list[bytes] = []
        numbers: list[int] = []
        notes: list[bytes] = []
        limits: list[bytes] = []
        seen: dict[Limit, tuple[int, hashlib.blake2b, list[bytes], bool]] = {}
        for request in batch:
            numbers.append(len(request.charges))
            for limit, subject, cost, action in request.charges:
                known = seen.get(limit)
                if known is None:
                    packed, prepared = self._prepared(limit)
                    if limit.calendar:
                        now = time.time() if now_us is None else now_us / SECOND_US
                        packed += boundaries(limit.calendar, int(now // 3600))
                    limits.append(packed)
                    known = seen[limit] = len(limits), *prepared
                index, hasher, heads, has_extras = known
                numbers += (index, cost, action)
                if action >= RELEASE:
                    keys.append(key_name(heads, subject[:DIGEST_SIZE]))
                    notes.append(subject[DIGEST_SIZE:])
                    continue
                hasher = hasher.copy()
                hasher.update(subject)
                digest = hasher.digest()
                keys.append(key_name(heads, digest))
                if not has_extras:
                    continue
                if limit.block_us and action == TAKE:
                    keys.append(self._ban_key(limit, digest))
                if limit.algorithm is _LEAKY_BUCKET:
                    notes.append(_DOUBLE.pack(request.max_delay_us if action == TAKE else 0))
                elif limit.algorithm is _SEMAPHORE:
                    hold = new_hold(digest, cost, limit.lease_us or request.lease_us, limit.shadow)
                    notes.append(hold[DIGEST_SIZE:])
                    if cost:
                        request.holds = [*(request.holds or ()), hold]
        return (
            b"EVALSHA",
            SHA,
            b"%d" % len(keys),
            *keys,
            b"" if now_us is None else b"%d" % now_us,
            struct.pack(f"<{len(numbers)}d", *numbers),
            b"%d" % len(limits),
            *limits,
            *notes,
        )

    def replay_command(
        self, batch: Sequence[Request], times_us: Sequence[int], expiry_base_us: int
    ) -> Command:
        """As `command`, with a time for each request. They must be in order, and within an hour."""
        parts = list(self.command(batch, times_us[-1]))
        times = struct.pack(f"<{len(times_us) + 1}d", expiry_base_us, *times_us)
        parts[3 + int(parts[2])] = b"@" + times
        return tuple(parts)


def outcomes(reply: bytes) -> list[Outcome]:
    """One for each charge of the batch, in order, and then one that starts with Redis's time."""
    return list(_OUTCOME.iter_unpack(reply))
