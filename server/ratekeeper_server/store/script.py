"""The Lua script, and the layout of its arguments and reply (see lua/driver.lua)."""

import hashlib
import struct
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Final, Protocol

from ratekeeper_server.model import RELEASE, Algorithm, Charge, Limit, Outcome
from ratekeeper_server.store.keys import DIGEST_SIZE, Keys, key_name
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

_LIMIT: Final = struct.Struct("<dBcdd")
_OUTCOME: Final = struct.Struct("<4q")


class Request(Protocol):
    charges: list[Charge]
    lease_us: int  # for limits that state none
    holds: list[bytes] | None  # set here: the slots that the request asks for


Command = tuple[bytes, ...]
_Prepared = tuple[bytes, hashlib.blake2b, list[bytes], bool]


class Script:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._prepared = lru_cache(maxsize=16_384)(self._prepare)

    def _prepare(self, limit: Limit) -> _Prepared:
        flags = limit.count_denied | limit.shadow << 1 | limit.quota << 2 | limit.peer << 3
        return (
            _LIMIT.pack(limit.size, flags, limit.algorithm.value, limit.count, limit.period_us),
            self._keys.hasher(limit),
            self._keys.heads[limit.algorithm],
            limit.algorithm is Algorithm.semaphore,
        )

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
                    packed, hasher, heads, leased = self._prepared(limit)
                    limits.append(packed)
                    known = seen[limit] = len(limits), hasher, heads, leased
                index, hasher, heads, leased = known
                numbers += (index, cost, action)
                if action < RELEASE:
                    hasher = hasher.copy()
                    hasher.update(subject)
                    digest = hasher.digest()
                    if leased:
                        hold = new_hold(digest, cost, limit.lease_us or request.lease_us)
                        notes.append(hold[DIGEST_SIZE:])
                        if cost:
                            request.holds = [*(request.holds or ()), hold]
                else:
                    digest = subject[:DIGEST_SIZE]
                    notes.append(subject[DIGEST_SIZE:])
                keys.append(key_name(heads, digest))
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


def outcomes(reply: bytes) -> list[Outcome]:
    """One for each charge of the batch, in order."""
    return list(_OUTCOME.iter_unpack(reply))
