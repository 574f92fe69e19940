"""The words that rules, engine, store and front ends share."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum, IntEnum
from math import ceil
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

MAX_COST: Final = 2**47  # This is above any limit, so a larger cost is cut to it.
MAX_DECIMALS: Final = 9
_POWERS_OF_TEN: Final[list[int]] = [10**places for places in range(MAX_DECIMALS + 1)]
MAX_CHARGES: Final = 256  # One request may have this many charges.
MAX_ENTRIES: Final = 4096  # One request may have this many attributes or descriptor entries.
INLINE: Final = "(inline) "  # This starts the label of each inline limit, and of no rule.


type Costs = Mapping[str, Decimal]
"""A request's costs are by name. One with the empty name is for the limits that count no name."""
NO_COSTS: Final[Costs] = {}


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

    @property
    def is_bucket(self) -> bool:
        """Whether its level falls at an even rate, and not as a window moves."""
        return self in (Algorithm.token_bucket, Algorithm.leaky_bucket)


class Calendar(NamedTuple):
    """Windows of one day, of one week from Monday, or of some months from January."""

    zone: str
    days: int = 0
    months: int = 0
    day: int = 1  # A month starts on this day, or on its last if it is too short.


@dataclass(frozen=True, slots=True)
class Response:
    """What the end user should get in place of the page."""

    status: int = 429
    headers: tuple[tuple[str, str], ...] = ()
    body: str = ""
    drop: bool = False  # The connection is to be closed without an answer.


class OnFailure(IntEnum):
    """What a limit says when Redis cannot. Among a request's limits, the highest wins."""

    allow = 0
    local = 1  # The standby grants this instance's share.
    error = 2
    deny = 3


type LimitName = tuple[str, str]
"""A limit's name for operators is its domain and its label."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Limit:
    """One limit as the script needs it, whichever rule form or override it came from."""

    counter: bytes  # Limits with the same counter and algorithm share their counts.
    algorithm: Algorithm
    size: int  # This is the most that can be in use.
    has_burst: bool = False  # The size was stated, and does not follow from the rate.
    reserved: int = 0  # This much beyond the size is kept for the requests that `reserve` names.
    count: int = 0  # The rate is this count in `period_us`. A semaphore has none.
    period_us: int = 0
    lease_us: int = 0  # With 0, the kind of caller sets a lease's length.
    block_us: int = 0  # No ban lasts longer than this.
    growing_bans_us: tuple[int, ...] = ()  # If bans grow, each repeat gets the next of these.
    pausable: bool = False  # Its checks read its ban's key, which has any pause.
    calendar: Calendar | None = None
    fixed_cost: int = 0  # If it is set, this takes the place of the caller's cost.
    counts: str = ""  # It takes the cost of this name.
    decimals: int = 0  # Its size, rate and costs are whole numbers of this decimal place.
    count_on: frozenset[int] = frozenset()  # These three have statuses of the response.
    refund_on: frozenset[int] = frozenset()
    reset_on: frozenset[int] = frozenset()
    has_cases: bool = False  # Other sizes and rates share its counter.
    has_start_day: bool = False  # Months that start on other days may share its counter.
    headers: str = "tightest"  # The RateLimit header lists `all` limits, the `tightest`, or `none`.
    reference: bytes = b""  # With this, any instance can find it again in the rules.
    domain: str = ""
    name: str = ""
    label: str = ""  # Operators know it by this, which is unique in its domain.
    source: bytes = b""  # Only an inline limit has this: its domain and settings, as they came.
    site: tuple[tuple[bytes, bytes], ...] = ()  # These attributes name its view or route.
    # These give a descriptor's place, as envoyproxy/ratelimit's metrics do.
    levels: tuple[str, ...] = ()
    # These attributes make the subject. With None, the subject names its own.
    per: tuple[bytes, ...] | None = ()
    show_values: bool = False
    on_failure: OnFailure = OnFailure.error
    response: Response = Response()
    count_denied: bool = False
    shadow: bool = False
    quota: bool = False  # It refuses only when all the request's quotas are over.
    peer: bool = False  # As in envoyproxy/ratelimit, a look passes when it is exactly full.
    provisional: bool = False  # What it takes is pending, and can earn nobody a ban.
    override: str = ""  # If an override has changed the limit, this is rate, exempt or block.
    blocked_until: float = 0  # If an override blocks the caller, it ends at this Unix time.
    # An override's rate counts in a layer, over the limits that it replaces (see lua/layers.lua).
    layer: bytes = b""  # It ends the key's name.
    beneath: tuple[Limit, ...] = ()
    follows: bool = False  # It lies beneath another.
    is_hashed: bool = False  # Its subjects are a key's digest, and then an override's id.
    on_standby: bool = False  # The standby has counted this. Any release may free such a slot.
    reads_accounts: bool = False  # Its bucket or its size may depend on an account.
    read_only: bool = False  # A look at it changes nothing, and may show less than 0 remaining.

    @property
    def follows_cost(self) -> bool:
        """Whether refunds and late charges apply. A slot goes back only by its lease."""
        return self.algorithm is not Algorithm.semaphore and not self.fixed_cost

    @property
    def full_name(self) -> LimitName:
        unnamed = "(receipts)" if self.algorithm is Algorithm.receipt else "(limits from Envoy)"
        return self.domain, self.label or unnamed

    @property
    def has_ban_key(self) -> bool:
        return bool(self.block_us or self.pausable)

    @property
    def needs_report(self) -> bool:
        """Whether a request's response can change what it is charged."""
        return bool(self.count_on or self.refund_on or self.reset_on or self.counts)

    def price(self, cost: int, costs: Costs = NO_COSTS) -> int:
        """Return what a request with these costs comes to. A finer cost rounds up."""
        if self.fixed_cost:
            return self.fixed_cost
        stated = costs.get(self.counts, 0 if self.counts else cost)
        return min(ceil(stated * self.unit), MAX_COST)

    def price_at_check(self, cost: int, costs: Costs = NO_COSTS) -> int:
        return 0 if self.count_on else self.price(cost, costs)

    @property
    def unit(self) -> int:
        """The whole number that stands for 1."""
        return _POWERS_OF_TEN[self.decimals]

    @property
    def shown_count(self) -> int:
        """The rate's count or the number of slots, in the whole units that callers are told."""
        return (self.count if self.period_us else self.size) // self.unit

    def amount(self, whole: int) -> float:
        """Return a count in the units of the rule file."""
        return whole / self.unit if self.decimals else whole


class _Lengths(dict[int, bytes]):
    def __missing__(self, length: int) -> bytes:
        return b"%d:" % length


LENGTHS: Final = _Lengths({length: b"%d:" % length for length in range(256)})
"""What `join` puts before a value of each length."""


def split(joined: bytes) -> list[bytes]:
    """Return the values that `join` was given."""
    parts, at = [], 0
    while at < len(joined):
        start = joined.index(b":", at) + 1
        at = start + int(joined[at : start - 1])
        parts.append(joined[start:at])
    return parts


def join(*parts: bytes) -> bytes:
    """Encode values so that no other values give the same bytes."""
    return b"".join([LENGTHS[len(part)] + part for part in parts])
