"""The settings that say how much a limit allows, and what happens past it."""

from dataclasses import replace
from fractions import Fraction
from functools import cache
from math import ceil
from typing import Annotated, Any, Final
from zoneinfo import available_timezones

from pydantic import PlainValidator, WithJsonSchema

from ratekeeper_server.model import (
    MAX_DECIMALS,
    UNITS_US,
    Algorithm,
    Calendar,
    Limit,
    OnFailure,
    Response,
    join,
)
from ratekeeper_server.rules.files.condition_spec import WhenText
from ratekeeper_server.rules.files.quantities import (
    MAX_COUNT,
    MAX_PERIOD_US,
    Rate,
    duration_us,
    share,
)
from ratekeeper_server.rules.files.response_spec import ResponseText
from ratekeeper_server.rules.files.spec import (
    Amount,
    BadKey,
    Count,
    DurationUs,
    RateText,
    Spec,
    from_text,
    one_of,
    one_or_more,
    texts,
)
from ratekeeper_server.text import quoted

_ALGORITHMS: Final = [each.name for each in Algorithm if each.keeps_a_rate]
_MAX_BAN_LENGTHS: Final = 32
_USUAL_RESPONSES: Final = {status: Response(status) for status in (429, 503)}


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def _zone(text: str) -> str:
    if name := _zones().get(text.strip().lower().replace(" ", "_")):
        return name
    raise ValueError(f"unknown time zone {quoted(text)}; write a name such as Europe/Berlin")


def _ban_lengths(value: Any) -> tuple[int, ...]:
    if len(lengths := tuple(map(duration_us, texts(value)))) > _MAX_BAN_LENGTHS:
        raise ValueError(f"give {_MAX_BAN_LENGTHS} lengths at most")
    return lengths


_BanLengths = Annotated[
    tuple[int, ...], PlainValidator(_ban_lengths), WithJsonSchema(one_or_more({"type": "string"}))
]


OnFailureText = Annotated[str, one_of(OnFailure.__members__)]


class Reserve(Spec):
    """A share of a limit that only some requests may use."""

    share: Annotated[Fraction, from_text(share)]
    """Such as 20%."""
    when: WhenText
    """The requests that may use it."""


class LimitSettings(Spec):
    """The settings that both rule forms have."""

    rate: RateText | None = None
    """Such as 100/m, 20/10s or 5 per minute. 0/s refuses all."""
    algorithm: Annotated[str, one_of(_ALGORITHMS)] | None = None
    """How the rate is kept. The default is token_bucket."""
    burst: Amount | None = None
    """A token bucket's size; by default the rate's count. For a leaky bucket, how many may wait."""
    timezone: Annotated[str, from_text(_zone)] | None = None
    """Whose days, weeks, months or years a fixed window follows. The default is UTC."""
    concurrency: Count | None = None
    """How many slots may be held at once."""
    lease: DurationUs | None = None
    """How long a silent holder keeps a slot. The default is 60s, and 10m for gateways."""
    cost: Amount | None = None
    """What a request costs this limit, whatever cost the caller states."""
    reserve: Reserve | None = None
    """A share that only some requests may use."""
    count_denied: bool = False
    """Whether refused attempts count too."""
    block_for: _BanLengths = ()
    """How long to refuse a key that goes over. With a list, each repeat gets the next length."""
    pausable: bool = False
    """Whether applications may `pause` it, as when a vendor answers 429."""
    decimals: Count = 0
    """How many decimal places the count and its costs have, as for money."""
    shadow: bool = False
    """Count and report, but never refuse."""
    response: ResponseText | None = None
    """What a refused request gets."""
    on_failure: OnFailureText = "error"
    """What to answer when Redis cannot. `local` grants a share; `error` leaves it to the caller."""
    show_values: bool = False
    """Show callers' values in logs and on the dashboard. Otherwise only addresses are shown."""

    def inherit_policy(self, on_failure: str) -> None:
        """Take the file's `on_failure`, unless this limit has its own."""
        if "on_failure" not in self.model_fields_set:
            self.on_failure = on_failure

    def stated_rate(self) -> Rate | None:
        return self.rate

    def chosen_algorithm(self) -> Algorithm:
        if self.concurrency is not None:
            return Algorithm.semaphore
        return Algorithm[self.algorithm or "token_bucket"]

    def _whole(self, amount: Fraction | None) -> Fraction:
        """Return an amount in units of the last decimal place."""
        return (amount or Fraction(0)) * int(10**self.decimals)

    def _kept_rate(self) -> Rate | None:
        rate = self.stated_rate()
        return replace(rate, count=self._whole(rate.count)) if rate and self.decimals else rate

    def _check_amounts(self) -> None:
        if self.decimals > MAX_DECIMALS:
            raise BadKey("decimals", f"`decimals` must be from 0 to {MAX_DECIMALS}")
        rate = self.stated_rate()
        for key, amount in (
            ("burst", self.burst),
            ("cost", self.cost),
            ("rate", rate.count if rate else None),
        ):
            whole = self._whole(amount)
            if whole.numerator > MAX_COUNT:
                raise BadKey(key, f"`{key}` is too large for {self.decimals} `decimals`")
            if whole.denominator != 1 and (self.decimals or key != "rate"):
                wanted = "a whole number" if not self.decimals else "within the limit's `decimals`"
                raise BadKey(key, f"`{key}` must be {wanted}")
        if rate and rate.period_us * self._whole(rate.count).denominator > MAX_PERIOD_US:
            raise BadKey(
                "rate", "`rate` has too many decimals; set `decimals`, or use a longer period"
            )

    def check_settings(self, may_never_fit: bool = False) -> None:
        self._check_amounts()
        rate = self._kept_rate()
        if self.concurrency is not None:
            if rate:
                raise BadKey("concurrency", "a limit has a rate or `concurrency`; write two limits")
            for key in ("algorithm", "burst", "count_denied", "timezone", "decimals"):
                if getattr(self, key):
                    raise BadKey(key, f"`{key}` goes with `rate`, not with `concurrency`")
        elif rate:
            self._check_rate(rate)
        else:
            raise BadKey("rate", "a limit needs `rate` or `concurrency`")
        if self.cost == 0:
            raise BadKey("cost", "a `cost` of 0 would never use the limit")
        if not may_never_fit and 0 < self._size() < self._whole(self.cost):
            room = f"{self._size() / 10**self.decimals:.15g}"
            raise BadKey("cost", f"this limit has room for {room}, so nothing would pass")
        if self.reserve:
            if self.count_denied or self.block_for:
                message = "`count_denied` and `block_for` would let other requests use up `reserve`"
                raise BadKey("reserve", message)
            if self.reserve.share < 1 and not self._open_to_all(self._size()):
                message = f"this limit has room for {self._size()}, and `reserve` would take it all"
                raise BadKey("reserve", message)

    def _check_rate(self, rate: Rate) -> None:
        algorithm = self.chosen_algorithm()
        if self.lease:
            raise BadKey("lease", "`lease` goes with `concurrency`, not with `rate`")
        if self.timezone and not self._calendar():
            raise BadKey(
                "timezone",
                "`timezone` needs `algorithm: fixed_window` and a `rate` per day, week or month",
            )
        if self.burst and not rate.count:
            raise BadKey("burst", "a rate of 0 refuses all; remove `burst`")
        if algorithm is Algorithm.token_bucket:
            if self.burst == 0 and rate.count:
                raise BadKey("burst", "a bucket of size 0 refuses all; for no bursts, write 1")
        elif algorithm is not Algorithm.leaky_bucket:
            if self.burst is not None:
                raise BadKey("burst", f"`burst` does not apply to {algorithm.name}")
            if rate.count.denominator != 1:
                raise BadKey(
                    "rate",
                    "a window holds a whole number; for 1.5/s, write 3/2s or set `decimals`",
                )

    def _calendar(self) -> Calendar | None:
        if self.rate and self.chosen_algorithm() is Algorithm.fixed_window:
            days = {UNITS_US["day"]: 1, UNITS_US["week"]: 7}.get(self.rate.period_us, 0)
            # Days in UTC are the epoch's own.
            if self.rate.months or days > 1 or (days and self.timezone):
                return Calendar(self.timezone or "UTC", days, self.rate.months)
        return None

    def _size(self) -> int:
        rate = self._kept_rate()
        if not rate or not rate.count:
            return self.concurrency or 0
        if self.chosen_algorithm() is Algorithm.leaky_bucket:
            return int(self._whole((self.burst or Fraction(0)) + 1))
        return ceil(self._whole(self.burst) or rate.count)

    def _open_to_all(self, size: int) -> int:
        return size - ceil(size * self.reserve.share) if self.reserve else size

    def compile(
        self, counter: bytes, name: str, shadow: bool = False, peer: bool = False, **fields: Any
    ) -> tuple[Limit, Limit]:
        """Return the limit as most requests meet it, and as those that may use its reserve do."""
        rate = self._kept_rate() or Rate(Fraction(0), 0)
        status = 503 if self.reserve else 429
        with_reserve = Limit(
            # A count in other units would mean something else.
            counter=counter + join(b"decimals", b"%d" % self.decimals)
            if self.decimals
            else counter,
            decimals=self.decimals,
            algorithm=self.chosen_algorithm(),
            size=self._size(),
            has_burst=bool(self.burst),
            count=rate.count.numerator,
            period_us=rate.period_us * rate.count.denominator,
            lease_us=self.lease or 0,
            block_us=max(self.block_for, default=0),
            growing_bans_us=self.block_for if len(self.block_for) > 1 else (),
            pausable=self.pausable,
            calendar=self._calendar(),
            fixed_cost=int(self._whole(self.cost)),
            name=name,
            response=self.response.compile(status) if self.response else _USUAL_RESPONSES[status],
            count_denied=self.count_denied or peer,
            shadow=self.shadow or shadow,
            peer=peer,
            on_failure=OnFailure[self.on_failure],
            show_values=self.show_values,
            **fields,
        )
        if not self.reserve:
            return with_reserve, with_reserve
        size = self._open_to_all(with_reserve.size)
        return replace(with_reserve, size=size, reserved=with_reserve.size - size), with_reserve
