"""Our own rule file: a list of `limits`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Any, Final, Self

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from ratekeeper_server.model import INLINE, Algorithm, Calendar, Limit
from ratekeeper_server.rules.files.case_spec import CASE_SETTINGS, Case
from ratekeeper_server.rules.files.condition_spec import PerText, WhenText
from ratekeeper_server.rules.files.limit_settings import LimitSettings, OnFailureText
from ratekeeper_server.rules.files.quantities import Rate, day_of_month, statuses
from ratekeeper_server.rules.files.spec import (
    WHOLE,
    BadKey,
    Count,
    Spec,
    Text,
    from_text,
    one_of,
    one_or_more,
    texts,
)
from ratekeeper_server.rules.values.addresses import Network, network
from ratekeeper_server.rules.values.attributes import attribute_name
from ratekeeper_server.text import quoted


def _sources(value: Any) -> list[Network | str]:
    """Networks, and the paths of list files."""
    sources: list[Network | str] = []
    for each in value if isinstance(value, list) and value else [value]:
        if isinstance(each, dict):
            if list(each) != ["file"]:
                raise ValueError(
                    "write a list file as {file: PATH}, and quote an address that ends in :"
                )
            if any("\0" in name for name in texts(each["file"])):
                raise ValueError("a path cannot have a NUL")
            sources += texts(each["file"])
        else:
            try:
                sources += map(network, texts(each))
            except ValueError as error:
                raise ValueError(f"{error}; write a list file as {{file: PATH}}") from None
    return sources


def _header(text: str) -> bytes:
    name = text.strip().lower().removeprefix("header:")
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise ValueError(f"{quoted(text)} is not one header's name, such as CF-Connecting-IP")
    return f"header:{name}".encode()


def _start(text: str) -> int | bytes:
    if re.fullmatch(r"[-+\d.\s]+(st|nd|rd|th)?", text):
        return day_of_month(text)
    name = attribute_name(text)
    if name in (b"method", b"host", b"path", b"client_ip"):
        raise ValueError(f"{quoted(text)} is no day of the month")
    return name


def _cost_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text):
        raise ValueError(f"{quoted(text)} is not one cost's name, such as output or usd")
    return text


def _statuses(value: Any) -> frozenset[int]:
    return frozenset(status for text in texts(value) for status in statuses(text))


_MAX_CASES: Final = 1000
_Statuses = Annotated[
    frozenset[int],
    PlainValidator(_statuses),
    WithJsonSchema(one_or_more({"type": ["integer", "string"]})),
]
_FILE = {"type": "object", "properties": {"file": {"type": "string"}}, "required": ["file"]}
Sources = Annotated[
    list[Network | str],
    PlainValidator(_sources),
    WithJsonSchema(one_or_more({"anyOf": [{"type": "string"}, _FILE]})),
]


class Access(Spec):
    """One of the three, with addresses, networks, `all` or {file: PATH}."""

    allow: Sources = Field(default_factory=list)
    """Let in, and still limited."""
    deny: Sources = Field(default_factory=list)
    """Refused with 403."""
    exempt: Sources = Field(default_factory=list)
    """Let in, and never limited."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise BadKey("", "each item of `access` has just one of allow, deny and exempt")
        return self


class LimitSpec(LimitSettings):
    """One limit, and the requests that it applies to."""

    name: Text = Field(min_length=1, max_length=200)
    """Shown to callers. A limit keeps its counts for as long as it keeps its name."""
    when: WhenText = Field(default_factory=dict)
    """The requests that it applies to: for each attribute, values, * patterns or networks."""
    unless: WhenText = Field(default_factory=dict)
    """The requests that it does not apply to."""
    per: PerText = ()
    """One bucket for each combination of these attributes. The default is one for all."""
    ignore_case: bool = False
    """Whether values of `per` that differ only in case or surrounding spaces share a bucket."""
    cases: list[Case] = Field(default_factory=list, max_length=_MAX_CASES)
    """Other rates and costs for some requests, all on this limit's one counter."""
    starts: Annotated[int | bytes, from_text(_start), WHOLE] = 1
    """The day on which a fixed window's month starts, or the attribute that has it."""
    counts: Annotated[str, from_text(_cost_name)] = ""
    """The name of the cost that this limit takes. A request that names none only looks."""
    count_on: _Statuses = frozenset()
    """The request only looks, and is charged afterwards if its response has such a status."""
    refund_on: _Statuses = frozenset()
    """A response with such a status gives the request's cost back."""
    reset_on: _Statuses = frozenset()
    """A response with such a status clears the caller's count."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_settings()
        if self.ignore_case and not self.per:
            raise BadKey("ignore_case", "`ignore_case` applies to the values of `per`; add one")
        if "starts" in self.model_fields_set and not ((each := self._calendar()) and each.months):
            raise BadKey(
                "starts", "`starts` needs `algorithm: fixed_window` and a `rate` per month"
            )
        self._check_statuses()
        for number in range(1, len(self.cases) + 1):
            try:
                self._check_case(number)
            except BadKey as error:
                raise BadKey(error.key, str(error), ("cases", number - 1)) from None
        return self

    def _check_statuses(self) -> None:
        for key in "count_on", "refund_on", "reset_on", "counts":
            if getattr(self, key) and self.concurrency is not None:
                raise BadKey(key, f"`{key}` goes with `rate`, not with `concurrency`")
        if self.count_on and self.refund_on:
            raise BadKey("refund_on", "with `count_on` nothing is taken first; use one of the two")
        if self.count_on and self.count_denied:
            raise BadKey("count_denied", "with `count_on` a refused request has nothing to count")
        if self.reset_on & self.count_on:
            raise BadKey("reset_on", "a status is in both `count_on` and `reset_on`")
        if self.counts and self.cost:
            raise BadKey("cost", "a limit takes a fixed `cost` or `counts` a named one, not both")

    def _check_case(self, number: int) -> None:
        case = self.cases[number - 1]
        if self.rate and case.concurrency is not None:
            raise BadKey(
                "concurrency", "this limit has a `rate`, so no case can have `concurrency`"
            )
        if not self.rate and case.rate:
            raise BadKey("rate", "this limit has `concurrency`, so no case can have a `rate`")
        if self.rate and case.rate and replace(case.rate, count=self.rate.count) != self.rate:
            raise BadKey("rate", "all cases share one counter, so they need the limit's own period")
        # A route may cost more than the smallest plan allows.
        self.in_cases((number,) * len(CASE_SETTINGS), 1).check_settings(may_never_fit=True)

    def _setting(self, setting: str, number: int) -> Any:
        own = getattr(self.cases[number - 1], setting) if number else None
        return getattr(self, setting) if own is None else own

    def in_cases(self, numbers: Sequence[int], day: int) -> Self:
        """Return the limit with each setting from the case of that number, or its own for 0."""
        if not (self.cases or isinstance(self.starts, bytes)):
            return self
        settings = {
            name: self._setting(name, number)
            for name, number in zip(CASE_SETTINGS, numbers, strict=True)
        }
        if settings["rate"] and not settings["rate"].count:
            settings["burst"] = None  # A rate of 0 refuses all, whatever burst the others have.
        return self.model_copy(
            update=settings | ({"starts": day} if isinstance(self.starts, bytes) else {})
        )

    def strictest(self, setting: str, candidates: list[int], chosen: list[int]) -> int:
        """Return the candidate case whose setting admits least, given the cases chosen so far."""

        def generosity(number: int) -> Fraction:
            value = self._setting(setting, number)
            if setting == "cost":
                return -Fraction(value or 1)
            if setting == "burst" and value is None:  # The bucket's size then follows its rate.
                is_queue = self.chosen_algorithm() is Algorithm.leaky_bucket
                value = 0 if is_queue else self._setting("rate", chosen[0])
            return Fraction(value.count if isinstance(value, Rate) else value or 0)

        return min(candidates, key=generosity)

    def _calendar(self) -> Calendar | None:
        calendar = super()._calendar()
        if calendar and isinstance(self.starts, int):
            return calendar._replace(day=self.starts)
        return calendar

    def compile_item(self, counter: bytes, **fields: Any) -> tuple[Limit, Limit]:
        """Do as `compile` does, with the settings that only an item of `limits` has."""
        return self.compile(
            counter,
            self.name,
            label=self.name,
            per=self.per,
            counts=self.counts,
            count_on=self.count_on,
            refund_on=self.refund_on,
            reset_on=self.reset_on,
            has_cases=bool(self.cases),
            has_start_day="starts" in self.model_fields_set,
            **fields,
        )


class Accounts(Spec):
    """Attributes that are stored for a caller, and join each of its requests."""

    by: Annotated[bytes, from_text(attribute_name)]
    """The attribute that names the caller, such as header:X-Api-Key."""


class LimitFile(Spec):
    """One domain's rules, as a list of limits."""

    model_config = ConfigDict(title="Ratekeeper rules")

    domain: Text = Field(min_length=1)
    """The name by which callers ask for these rules."""
    trusted_proxies: Sources = Field(default_factory=list)
    """Addresses to pass over, from the right, in X-Forwarded-For."""
    client_ip_header: Annotated[bytes, from_text(_header)] = Field(default_factory=bytes)
    """The header in which trusted_proxies send the client's address, such as CF-Connecting-IP."""
    ipv4_prefix: Count = 32
    """IPv4 clients that share this many bits share a bucket."""
    ipv6_prefix: Count = 64
    """IPv6 clients that share this many bits share a bucket."""
    headers: Annotated[str, one_of(("all", "tightest", "none"))] = "tightest"
    """Which of a request's limits the RateLimit headers list."""
    on_failure: OnFailureText = "error"
    """What this file's limits answer when Redis cannot, unless they say otherwise."""
    accounts: Accounts | None = None
    """Whose stored attributes join a request."""
    access: list[Access] = Field(default_factory=list)
    """Read in order, before any limit. The first match wins."""
    limits: list[LimitSpec] = Field(default_factory=list)
    """Every limit that matches applies."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, most in ("ipv4_prefix", 32), ("ipv6_prefix", 128):
            if getattr(self, key) > most:
                raise BadKey(key, f"`{key}` must be from 0 to {most}")
        if any(each.name.startswith(INLINE) for each in self.limits):
            raise BadKey("limits", f"only an inline limit's name starts with `{INLINE.strip()}`")
        if self.client_ip_header and not self.trusted_proxies:
            message = (
                "anyone can send that header, so list the proxies that do in `trusted_proxies`"
            )
            raise BadKey("client_ip_header", message)
        for limit in self.limits:
            limit.inherit_policy(self.on_failure)
        return self
