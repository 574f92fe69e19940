"""An override as it is stored and exported."""

import time
from hashlib import blake2b
from math import inf
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ratekeeper_server.limiter.override_terms import Terms
from ratekeeper_server.model import Limit, join
from ratekeeper_server.settings import parse_time

_LAST_SECOND = 253_402_300_799  # This is the end of the year 9999.

OverrideId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


def read_time(value: object) -> object:
    """Turn a time in ISO 8601 into Unix time, and leave any other value as it is."""
    return parse_time(value) if isinstance(value, str) and "-" in value[1:] else value


class Ruling(BaseModel):
    """Terms for a caller, with their end and an operator's note."""

    model_config = ConfigDict(extra="forbid")

    rate: Annotated[str, Field(max_length=80)] | None = None
    burst: int | None = None
    concurrency: int | None = None
    exempt: bool = False
    block: bool = False
    until: Annotated[float, Field(gt=0, le=_LAST_SECOND)] | None = None  # This is a Unix time.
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
        return read_time(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = self.rate is not None, self.concurrency is not None, self.exempt, self.block
        if kinds.count(True) != 1:
            raise ValueError("give exactly one of rate, concurrency, exempt and block")
        if self.burst is not None and self.rate is None:
            raise ValueError("a burst goes with a rate")
        return self


class Override(Ruling):
    """Format 1. The caller's values are not in it, but for those that `caller` may show."""

    id: OverrideId
    domain: str
    limit: str
    scope: str  # This tells whether `per` and the secret are still what the id was made with.
    caller: str
    # These are the caller's older rulings that outlast this one.
    then: Annotated[list[Ruling], Field(max_length=100)] = []

    def with_rulings(self, rulings: list[Ruling]) -> Override | None:
        """Return this caller's override with the rulings that outlast all before them, if any."""
        if len(rulings) == 1 and rulings[0] is self and not self.then:  # Most need no copy.
            return self if self.end > time.time() else None
        lasting: list[Ruling] = []
        for each in rulings:
            if each.end > (lasting[-1].end if lasting else time.time()):
                lasting.append(Ruling(**each.model_dump(include=set(Ruling.model_fields))))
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
    """Start the hash that, once it is given a subject, is the id of that subject's override."""
    name = join(b"override", limit.domain.encode(), limit.label.encode(), join(*limit.per or ()))
    return blake2b(name, digest_size=16, key=secret)


def override_id(limit: Limit, subject: bytes, secret: bytes) -> str:
    hasher = hasher_for(limit, secret)
    hasher.update(subject)
    return hasher.hexdigest()


def scope_of(limit: Limit, secret: bytes) -> str:
    return override_id(limit, b"scope", secret)[:8]
