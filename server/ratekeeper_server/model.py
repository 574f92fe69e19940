"""The words that rules, engine, store and front ends share."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Final, NamedTuple

SECOND_US: Final = 1_000_000
DAY_US: Final = 86_400 * SECOND_US
UNITS_US: Final = {
    "second": SECOND_US,
    "minute": 60 * SECOND_US,
    "hour": 3600 * SECOND_US,
    "day": DAY_US,
    "week": 7 * DAY_US,
    "month": 30 * DAY_US,
    "year": 365 * DAY_US,
}

MAX_COST: Final = 2**47  # above any limit; larger costs are cut to this
MAX_CHARGES: Final = 256  # in one request
MAX_ENTRIES: Final = 4096  # attributes or descriptor entries, in one request


class Algorithm(Enum):
    """Named after its file in lua/. The value marks its keys, so it must never change."""

    token_bucket = b"t"
    fixed_window = b"f"
    sliding_log = b"l"
    sliding_window = b"w"
    leaky_bucket = b"k"
    semaphore = b"s"
    # State that serves the others.
    ban = b"b"
    receipt = b"r"

    @property
    def keeps_a_rate(self) -> bool:
        return self not in (Algorithm.semaphore, Algorithm.ban, Algorithm.receipt)


class Calendar(NamedTuple):
    """Windows of one day, of one week from Monday, or of some months from January."""

    zone: str
    days: int = 0
    months: int = 0


@dataclass(frozen=True, slots=True)
class Response:
    """What the end user should get in place of the page."""

    status: int = 429
    headers: tuple[tuple[str, str], ...] = ()
    body: str = ""
    drop: bool = False  # close the connection without an answer


class OnFailure(IntEnum):
    """What a limit says when Redis cannot. Among a request's limits, the highest wins."""

    allow = 0
    error = 1
    deny = 2


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Limit:
    """One limit as the script needs it, whichever rule form or override it came from."""

    counter: bytes  # limits with the same counter and algorithm share their counts
    algorithm: Algorithm
    size: int  # the most that can be in use
    has_burst: bool = False  # the size was stated, and does not follow from the rate
    reserved: int = 0  # beyond that, for other requests
    count: int = 0  # the rate, with period_us; a semaphore has none
    period_us: int = 0
    lease_us: int = 0  # 0 leaves it to the kind of caller
    block_us: int = 0
    calendar: Calendar | None = None
    fixed_cost: int = 0  # if set, used in place of the caller's
    domain: str = ""
    name: str = ""
    label: str = ""  # unique in its domain, for operators; a limit from a caller has none
    levels: tuple[str, ...] = ()  # a descriptor's place, as envoyproxy/ratelimit's metrics say it
    per: tuple[bytes, ...] | None = ()  # the subject's attributes; None if it names its own
    show_values: bool = False
    on_failure: OnFailure = OnFailure.error
    response: Response = Response()
    count_denied: bool = False
    shadow: bool = False
    quota: bool = False  # refuses only when all the request's quotas are over
    peer: bool = False  # envoyproxy/ratelimit's own kind: a look passes when exactly full
    provisional: bool = False  # What it takes is pending, and can earn nobody a ban.
    override: str = ""  # If an override has changed the limit, this is rate, exempt or block.
    blocked_until: float = 0  # If an override blocks the caller, it ends at this Unix time.
    # An override's rate counts in a layer, over the limits that it replaces (see lua/layers.lua).
    layer: bytes = b""  # It ends the key's name.
    beneath: "tuple[Limit, ...]" = ()
    follows: bool = False  # It lies beneath another.

    @property
    def follows_cost(self) -> bool:
        """Whether refunds and late charges apply. A slot goes back only by its lease."""
        return self.algorithm is not Algorithm.semaphore and not self.fixed_cost


class _Lengths(dict[int, bytes]):
    def __missing__(self, length: int) -> bytes:
        return b"%d:" % length


LENGTHS: Final = _Lengths({length: b"%d:" % length for length in range(256)})
"""What `join` puts before a value of each length."""


def split(joined: bytes) -> list[bytes]:
    """The inverse of `join`."""
    parts, at = [], 0
    while at < len(joined):
        start = joined.index(b":", at) + 1
        at = start + int(joined[at : start - 1])
        parts.append(joined[start:at])
    return parts


def join(*parts: bytes) -> bytes:
    """Encode values so that no other values give the same bytes."""
    return b"".join([LENGTHS[len(part)] + part for part in parts])
