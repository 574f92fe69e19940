"""What callers pass in and get back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple
from uuid import UUID

from ratekeeper._costs import Cost, amounts_of
from ratekeeper.shared.headers import limit_headers, with_others, with_own

type Value = str | bytes | int | UUID
type Attributes = Mapping[str, Value | Sequence[Value] | None]
"""A list is a repeated attribute, and None a missing one."""
type Policy = Literal["open", "closed", "strict"]
"""Without a verdict a client allows or refuses. A strict one also refuses any degraded answer."""


class Reason(StrEnum):
    """Why a request got its decision. Each member is also its name as lower-case text."""

    WITHIN_LIMITS = "within_limits"
    """The request is allowed, and every limit had room."""
    NO_LIMIT = "no_limit"
    """The request is allowed because no limit applies, or the caller is exempt."""
    RATE = "rate"
    """A rate limit has no room until `retry_after` has passed."""
    CONCURRENCY = "concurrency"
    """A concurrency limit has no free slot."""
    BANNED = "banned"
    """The caller is banned by `block_for`, paused, or blocked by an operator for a time."""
    NEVER_FITS = "never_fits"
    """No wait helps: the cost is above the limit's size, or an operator's block has no end."""
    DENIED = "denied"
    """The domain's access list denies the caller."""
    TOO_LARGE = "too_large"
    """The request is past a size limit, such as 1 MiB of attributes."""
    TOO_LATE = "too_late"
    """The request's turn in a leaky bucket would come after `max_delay`."""
    UNAVAILABLE = "unavailable"
    """There was no verdict, so a failure policy decided. `allowed` says which way."""


@dataclass(frozen=True)
class Limit:
    """A limit that needs no rule file, such as Limit("100/m") or Limit(concurrency=4).

    Give it to a client's methods as `limit`. The settings are spelt as in a rule file. The service
    checks them, so a bad one raises ConfigurationError when it is first used.
    """

    rate: str = ""
    """A count and a period, such as "100/m", "20/10s" or "10,000/day"."""
    _: KW_ONLY
    name: str = ""
    """The name that callers see, which is the rate by default.

    Limits with the same domain, name and algorithm share their counts.
    """
    algorithm: str = ""
    """How the rate is kept. The default is "token_bucket".

    The others are "sliding_log", "sliding_window", "fixed_window" and "leaky_bucket".
    """
    burst: int | None = None
    """A token bucket's size, which is the rate's count by default.

    For a leaky bucket it is how many requests may wait, and 0 by default.
    """
    timezone: str = ""
    """Whose calendar a fixed window follows, such as "Europe/Berlin". The default is UTC."""
    concurrency: int | None = None
    """In place of `rate`, how many slots may be held at once. Take them with `hold`."""
    lease: str = ""
    """How long a holder that has gone silent keeps its slots. The default is "60s"."""
    count_denied: bool = False
    """Whether refused attempts count too."""
    block_for: str = ""
    """How long to refuse a caller who has gone over, such as "15m". By default there is no ban."""
    shadow: bool = False
    """Whether to count and report, but never refuse or delay. See `Decision.would_refuse`."""
    on_failure: str = ""
    """What the service does when Redis gives no verdict.

    "local" grants each instance's share, and "allow" and "deny" do as they say. The default,
    "error", leaves it to the client's own `on_failure`.
    """


type Limits = Limit | Sequence[Limit]
"""Several limits are one check: all of them are charged, or none."""


@dataclass(frozen=True, slots=True)
class Response:
    """The HTTP response that the end user should get for a refusal, as its rule states it."""

    status: int = 429
    """The HTTP status."""
    headers: tuple[tuple[str, str], ...] = ()
    """The rule's own headers. `Decision.headers()` has these and the limit's."""
    body: str = ""
    """The rule's text for the body. It is empty if the rule has none."""
    drop: bool = False
    """Whether the rule asks for the connection to be closed without an answer."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What a caller has used of one limit, as `usage` returns it. Whole amounts are ints."""

    name: str
    """The limit's name."""
    used: float
    """The amount used. It is above `limit` if late charges, or a lower plan, have made it so."""
    remaining: float
    """The amount that is left."""
    limit: float
    """The limit's size for this caller."""
    reset_after: float = 0.0
    """The seconds until nothing is used, or until a fixed window ends."""
    period: float = 0.0
    """The rate's period in seconds, or 0 for a concurrency limit."""
    decimals: int = 0
    """How many decimal places the limit counts in."""
    banned_for: float = 0.0
    """The seconds until the caller's ban ends, or 0 if there is none."""
    shadow: bool = False
    """Whether the limit only counts, and never refuses."""
    override: str = ""
    """The kind of an operator's override: "rate", "exempt" or "block". It is empty without one."""


class OtherLimit(NamedTuple):
    """A limit that the headers list after the decision's own, in the terms of `limit_headers`."""

    name: str
    size: int
    period_ms: int
    remaining: int
    refill_after: float


@dataclass(slots=True)
class Decision:
    """The answer to a check. It is true if the request is allowed."""

    allowed: bool
    """Whether the request may go ahead."""
    reason: Reason
    """Why the request was allowed or refused."""
    degraded: bool = False
    """Whether the standby or a failure policy decided, and not the shared Redis."""
    limit: str | None = None
    """The name of the limit that refused, or that has the least left. It is None without one."""
    remaining: float | None = None
    """What that limit has left, as an int unless it has a fraction. It is None without a limit."""
    retry_after: float = 0.0
    """The seconds until a refused request would pass, or 0 if it was allowed.

    For CONCURRENCY it is only a hint. For NEVER_FITS, DENIED and TOO_LARGE no wait helps.
    """
    reset_after: float = 0.0
    """The seconds until nothing of that limit is used, or until its fixed window ends."""
    delay: float = 0.0
    """The seconds that the call has already slept for its turn in a leaky bucket."""
    would_refuse: tuple[str, ...] = ()
    """The names of the shadow limits that would have refused the request."""
    response: Response | None = None
    """What the end user should get for a refusal. It is None if the request was allowed."""
    # These are the rate's count, and its period in milliseconds.
    _rate: tuple[int, int] = field(default=(0, 0), repr=False)
    _others: tuple[OtherLimit, ...] = field(default=(), repr=False)
    _hides_limits: bool = field(default=False, repr=False)
    # These are the lease's id, and its length in seconds.
    _lease: tuple[str, float] | None = field(default=None, repr=False)
    # The receipt is None unless the cost was an estimate.
    _receipt: bytes | None = field(default=None, repr=False)
    _refill_after: float = field(default=0.0, repr=False)  # It is 0 if the service did not say.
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

        This makes no call, and is not awaited. However the block ends, the hold settles with the
        last amount stated for each name. An estimate whose name was never stated stands.

        Raises ValueError outside such a hold, where the client's `settle` serves instead.
        """
        if self._used is None:
            raise ValueError("used_so_far works only within a hold with estimate=True")
        self._used.update(amounts_of(cost))

    def headers(self) -> dict[str, str]:
        """Return the headers for the end user's response.

        They are `RateLimit` and `RateLimit-Policy` and, on a refusal, `Retry-After` and the rule's
        own.
        """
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
    """A request was refused. `decision` says why, and for how long.

    `hold`, `wait`, `limit` and the paced transports raise this. `check` returns its refusals.
    """

    def __init__(self, decision: Decision) -> None:
        """Make the error for a decision that is a refusal."""
        super().__init__(decision)
        self.decision = decision
        """The refusal, with its `reason`, `retry_after` and `headers()`."""

    def __str__(self) -> str:
        by = f" by {self.decision.limit!r}" if self.decision.limit else ""
        return f"refused{by} ({self.decision.reason}); retry after {self.decision.retry_after:g} s"


class ConfigurationError(Exception):
    """The set-up has a mistake, which no retry would mend and no failure policy hides.

    It may be an unknown domain, a bad inline limit, a bad token, or a certificate that has never
    worked.
    """
