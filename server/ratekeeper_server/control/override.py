"""An override as it is stored and exported, and what it makes of a limit."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import Annotated, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ratekeeper_server.model import MAX_COST, Algorithm, Limit, OnFailure, join
from ratekeeper_server.rules.files.limit_settings import LimitSettings
from ratekeeper_server.rules.files.spec import check_fields
from ratekeeper_server.settings import parse_time

_LAST_SECOND = 253_402_300_799  # of the year 9999

OverrideId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Terms(NamedTuple):
    rate: str | None = None
    burst: int | None = None
    concurrency: int | None = None
    exempt: bool = False
    block: bool = False


class Wish(BaseModel):
    """What an operator asks for a caller."""

    model_config = ConfigDict(extra="forbid")

    rate: Annotated[str, Field(max_length=80)] | None = None
    burst: int | None = None
    concurrency: int | None = None
    exempt: bool = False
    block: bool = False
    until: Annotated[float, Field(gt=0, le=_LAST_SECOND)] | None = None  # Unix time
    note: Annotated[str, Field(max_length=500)] = ""

    @property
    def terms(self) -> Terms:
        return Terms(self.rate, self.burst, self.concurrency, self.exempt, self.block)

    @property
    def end(self) -> float:
        return self.until or inf

    @field_validator("until", mode="before")
    @classmethod
    def _read_time(cls, value: object) -> object:
        is_date = isinstance(value, str) and value[4:5] == "-"
        return parse_time(str(value)) if is_date else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = self.rate is not None, self.concurrency is not None, self.exempt, self.block
        if kinds.count(True) != 1:
            raise ValueError("give exactly one of rate, concurrency, exempt and block")
        if self.burst is not None and self.rate is None:
            raise ValueError("a burst goes with a rate")
        return self


class Override(Wish):
    """Format 1. The caller's values are not in it, but for those that `caller` may show."""

    id: OverrideId
    domain: str
    limit: str
    scope: str  # tells whether `per` and the secret are still what the id was made with
    caller: str
    then: Annotated[list[Wish], Field(max_length=100)] = []  # older ones that outlast it

    def with_wishes(self, wishes: list[Wish]) -> "Override | None":
        """The same caller's, with each wish in turn for as long as it outlasts those before."""
        lasting: list[Wish] = []
        for each in wishes:
            if each.end > (lasting[-1].end if lasting else time.time()):
                lasting.append(Wish(**each.model_dump(include=set(Wish.model_fields))))
        return (
            self.model_copy(update={**dict(lasting[0]), "then": lasting[1:100]})
            if lasting
            else None
        )

    def record(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode()


def read_override(record: bytes) -> Override | None:
    try:
        return Override.model_validate_json(record)
    except ValueError:
        return None


class Generation(BaseModel):
    """Stored beside the overrides. A new one moves a whole limit to new keys."""

    domain: str
    limit: str
    generation: str


def hasher_for(limit: Limit, secret: bytes) -> blake2b:
    """A hash that is waiting for a subject, and then gives its override's id."""
    name = join(b"override", limit.domain.encode(), limit.label.encode(), join(*limit.per or ()))
    return blake2b(name, digest_size=16, key=secret)


def override_id(limit: Limit, subject: bytes, secret: bytes) -> str:
    hasher = hasher_for(limit, secret)
    hasher.update(subject)
    return hasher.hexdigest()


def scope_of(limit: Limit, secret: bytes) -> str:
    return override_id(limit, b"scope", secret)[:8]


@lru_cache(maxsize=65_536)
def overridden(limit: Limit, terms: Terms) -> Limit:
    """Raises ValueError if the terms do not fit this kind of limit."""
    if terms.exempt or terms.block:
        # Under another counter, so that the caller's use is still there afterwards.
        return replace(
            limit,
            counter=b"overridden",
            size=MAX_COST if terms.exempt else 0,
            reserved=0,
            shadow=terms.exempt,
            on_failure=OnFailure.deny,
            block_us=0,
            quota=limit.quota and terms.exempt,  # one that has room
            peer=False,
            count_denied=False,
        )
    if (terms.rate is None) != (limit.algorithm is Algorithm.semaphore):
        wanted = "a rate" if terms.rate is None else "a concurrency"
        raise ValueError(f"this limit takes {wanted}")
    size = limit.size + limit.reserved
    settings = {"rate": terms.rate, "burst": terms.burst, "concurrency": terms.concurrency}
    if terms.rate is not None:
        settings["algorithm"] = limit.algorithm.name
    given = {key: str(value) for key, value in settings.items() if value is not None}
    own = _compiled(given)
    if limit.calendar:
        with suppress(ValueError):  # the new period may be one that no calendar has
            own = _compiled(given | {"timezone": limit.calendar.zone})
    if limit.has_burst and terms.burst is None and own.size:
        # A lower rate must not bring a larger burst.
        is_queue = limit.algorithm is Algorithm.leaky_bucket
        own = replace(own, size=size if is_queue else min(size, own.size))
    reserved = own.size * limit.reserved // size if limit.reserved else 0
    return replace(
        limit,
        size=own.size - reserved,
        reserved=reserved,
        count=own.count,
        period_us=own.period_us,
        calendar=own.calendar,
    )


def _compiled(settings: dict[str, str]) -> Limit:
    spec = check_fields(LimitSettings, settings)
    spec.check_settings()
    return spec.compile(b"", "")[0]
