"""What callers pass in and get back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias
from uuid import UUID

from ratekeeper._costs import Cost, amounts_of
from ratekeeper.shared.headers import limit_headers, with_others, with_own

Value: TypeAlias = str | bytes | int | UUID
Attributes: TypeAlias = Mapping[str, Value | Sequence[Value] | None]
"""A list is a repeated attribute, and None a missing one."""
Policy: TypeAlias = Literal["open", "closed", "strict"]
"""Without a verdict a client allows or refuses. A strict one also refuses any degraded answer."""


class Reason(StrEnum):
    """Why a request got its decision."""

    WITHIN_LIMITS = "within_limits"
    NO_LIMIT = "no_limit"
    RATE = "rate"
    CONCURRENCY = "concurrency"
    BANNED = "banned"  # or paused, or blocked by an operator
    NEVER_FITS = "never_fits"  # the cost is above the limit's size
    DENIED = "denied"  # by the access list
    TOO_LARGE = "too_large"
    TOO_LATE = "too_late"  # the turn in a leaky bucket would come after max_delay
    UNAVAILABLE = "unavailable"  # the failure policy decided


@dataclass(frozen=True)
class Limit:
    """A limit that needs no rule file. The settings are spelt as they are there."""

    rate: str = ""
    _: KW_ONLY
    name: str = ""
    algorithm: str = ""
    burst: int | None = None
    timezone: str = ""
    concurrency: int | None = None
    lease: str = ""
    count_denied: bool = False
    block_for: str = ""
    shadow: bool = False
    on_failure: str = ""


Limits: TypeAlias = Limit | Sequence[Limit]
"""Several limits are one check: all of them are charged, or none."""


@dataclass(frozen=True, slots=True)
class Response:
    """What the end user should get for a refusal."""

    status: int = 429
    headers: tuple[tuple[str, str], ...] = ()
    body: str = ""
    drop: bool = False


@dataclass(frozen=True, slots=True)
class Usage:
    """What a caller has used of one limit. Whole amounts are ints, and times are in seconds."""

    name: str
    used: float  # It is above `limit` if late charges, or a lower plan, have made it so.
    remaining: float
    limit: float
    reset_after: float = 0.0  # This is the time until nothing is used, or a fixed window ends.
    period: float = 0.0  # It is 0 for a concurrency limit.
    decimals: int = 0
    banned_for: float = 0.0
    shadow: bool = False
    override: str = ""  # An operator's override is rate, exempt or block.


class OtherLimit(NamedTuple):
    """A limit that the headers list after the decision's own, in the terms of `limit_headers`."""

    name: str
    size: int
    period_ms: int
    remaining: int
    refill_after: float


@dataclass(slots=True)
class Decision:
    """True if allowed. Times are in seconds."""

    allowed: bool
    reason: Reason
    degraded: bool = False  # The standby has decided, or the client's or a limit's policy.
    limit: str | None = None  # the name of the one that refused, or that has the least left
    remaining: float | None = None  # None without a limit; an int unless it has a fraction
    retry_after: float = 0.0
    reset_after: float = 0.0
    delay: float = 0.0  # a leaky bucket's; it has been slept
    would_refuse: tuple[str, ...] = ()  # the shadow limits that were over
    response: Response | None = None  # None if allowed
    _rate: tuple[int, int] = field(default=(0, 0), repr=False)  # the count, the period in ms
    _others: tuple[OtherLimit, ...] = field(default=(), repr=False)
    _hides_limits: bool = field(default=False, repr=False)
    _lease: tuple[str, float] | None = field(default=None, repr=False)  # its id and length
    _receipt: bytes | None = field(default=None, repr=False)  # None unless the cost was an estimate
    _refill_after: float = field(default=0.0, repr=False)  # 0 if the service did not say
    _ticket: str = field(default="", repr=False)  # It is empty once the response is reported.
    # A later check of the same web request names this one by these bytes, if it was counted.
    _request: bytes = field(default=b"", repr=False, compare=False)
    # This has the amounts used so far. It is None except within a hold that has an estimate.
    _used: dict[str, float] | None = field(default=None, repr=False)
    # A settlement or a report calls this, since it may end a refusal that the cache repeats.
    _forget_refusal: Callable[[], None] | None = field(default=None, repr=False, compare=False)

    def __bool__(self) -> bool:
        return self.allowed

    def used_so_far(self, cost: Cost) -> None:
        """Within a `hold` that has an estimate, state the total that its work has used by now.

        This makes no call. However the block ends, the hold settles with the last amount stated
        for each name. An estimate whose name was never stated stands.
        """
        if self._used is None:
            raise ValueError("used_so_far works only within a hold with estimate=True")
        self._used.update(amounts_of(cost))

    def headers(self) -> dict[str, str]:
        """`RateLimit` and `RateLimit-Policy`; on a refusal, `Retry-After` and a rule's own."""
        headers: Sequence[tuple[str, str]] = ()
        if self.limit is not None:
            retry_after = None if self.allowed else self.retry_after
            left = int(self.remaining or 0)
            refill_after = self._refill_after or self.reset_after
            headers = limit_headers(self.limit, *self._rate, left, refill_after, retry_after)
            if self._hides_limits:
                headers = headers[2:]
            elif self._others:
                headers = with_others(
                    headers, [limit_headers(*each, None) for each in self._others]
                )
        elif self.reason is Reason.UNAVAILABLE and not self.allowed:
            headers = [("Retry-After", "1")]
        return dict(with_own(headers, self.response.headers if self.response else ()))


class RateLimited(Exception):
    """A request was refused. `decision` says why, and for how long."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision

    def __str__(self) -> str:
        by = f" by {self.decision.limit!r}" if self.decision.limit else ""
        return f"refused{by} ({self.decision.reason}); retry after {self.decision.retry_after:g} s"


class ConfigurationError(Exception):
    """A mistake in set-up, such as an unknown domain or a bad token. No policy hides it."""
