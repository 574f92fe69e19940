"""How an operator names a caller."""

from collections.abc import Iterable
from typing import Annotated, Final

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ratekeeper_server.model import MAX_ENTRIES, Limit
from ratekeeper_server.rules.loader import Domain, Rules
from ratekeeper_server.rules.values.addresses import UNKNOWN, address
from ratekeeper_server.rules.wording.masking import ADDRESSES, has_masks, label_of, mask_in
from ratekeeper_server.text import listing, nearest, quoted

_MOST_COMPARED: Final = 50  # Comparing labels is slow, and decisions wait meanwhile.


class NotFound(ValueError):
    """The rules have no such domain, limit or bucket."""


def _as_pairs(given: object) -> object:
    if isinstance(given, dict):
        return [(name, "" if value is None else value) for name, value in given.items()]
    return given


Attributes = Annotated[list[tuple[str, str]], BeforeValidator(_as_pairs)]
"""Attributes come as an object, or as a list of pairs if a name is repeated."""


class Caller(BaseModel):
    """Names a caller by its attributes, in all of a domain's limits or in one."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    domain: str
    attributes: Annotated[Attributes, Field(max_length=MAX_ENTRIES)] = []
    limit: str | None = None

    @property
    def pairs(self) -> list[tuple[bytes, bytes]]:
        return [raw_pair(name, value) for name, value in self.attributes]

    @property
    def is_masked(self) -> bool:
        return has_masks(self.attributes)

    def names(self, rule: Limit) -> bool:
        return self.limit in (rule.label, rule.name or None)

    def rules_if_any(self, rules: Rules) -> Domain | None:
        return rules.domains.get(_raw(self.domain))

    def rules(self, rules: Rules) -> Domain:
        if domain := self.rules_if_any(rules):
            return domain
        raise NotFound(rules.why_no_domain(self.domain))

    def named_limits(self, rules: Rules) -> list[Limit]:
        limits = self.rules(rules).limits
        if named := list(filter(self.names, limits)):
            return named
        raise self.no_such_limit([each.label for each in limits])

    def no_such_limit(self, labels: list[str]) -> NotFound:
        choices = listing([f"`{each}`" for each in labels])  # A label may have commas.
        hint = nearest(self.limit or "", labels[:_MOST_COMPARED]) or (
            f"use one of {choices}, as `ratekeeper limits` lists them"
        )
        return NotFound(f"{quoted(self.domain)} has no limit {quoted(self.limit)}; {hint}")


def ambiguous(attributes: Iterable[tuple[str, str]]) -> ValueError:
    who = quoted(label_of(tuple(attributes)))
    return ValueError(f"several callers happen to share the mask {who}; give the real value")


def raw_pair(name: str, value: str) -> tuple[bytes, bytes]:
    """Return an attribute as a request would carry it. Raises ValueError if none could."""
    if mask_in(value):
        raise ValueError(f"{quoted(value)} is a masked value, and this needs the real one")
    if (
        value
        and _raw(name).lower() in ADDRESSES
        and UNKNOWN in map(address, _raw(value).split(b","))
    ):
        hint = "; for a network, use the rules' access list" if "/" in value else ""
        raise ValueError(f"{quoted(value)} is not one address{hint}")
    return _raw(name), _raw(value)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
