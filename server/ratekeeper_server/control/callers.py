"""Finds the limits and buckets that an operator means."""

import re
from itertools import islice
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES, Limit
from ratekeeper_server.rules.loader import Domain, Rules
from ratekeeper_server.rules.matching.matcher import Accounts, Bucket
from ratekeeper_server.rules.values.addresses import UNKNOWN, address
from ratekeeper_server.text import listing, quoted, suggest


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

    def rules(self, rules: Rules) -> Domain:
        if domain := rules.domains.get(_raw(self.domain)):
            return domain
        inline = "limits that callers bring, such as Django's, are beyond these commands"
        raise NotFound(f"{rules.why_no_domain(self.domain)} ({inline})")

    def named_limits(self, rules: Rules) -> list[Limit]:
        limits = self.rules(rules).limits
        if named := [each for each in limits if self.limit in (each.label, each.name or None)]:
            return named
        hint = suggest(self.limit or "", [each.label for each in limits[:50]])
        raise NotFound(f"{quoted(self.domain)} has no limit {quoted(self.limit)}; {hint}")

    def buckets(self, rules: Rules, accounts: Accounts) -> list[Bucket]:
        """Its own. One that everyone shares is meant only if it is named, with no attributes."""
        domain = self.rules(rules)
        if self.attributes:
            found = list(islice(domain.owned_by(self.pairs, self.limit, accounts), MAX_CHARGES + 1))
        else:
            named = self.named_limits(rules) if self.limit is not None else []
            found = [(each, b"") for each in named if each.per == ()]
        if len(found) > MAX_CHARGES:
            raise ValueError(f"that is a caller of over {MAX_CHARGES} limits; name one")
        if not found:
            limits = domain.limits if self.limit is None else self.named_limits(rules)
            raise NotFound(f"these attributes name no caller's bucket; {_needs(limits)}")
        return found


def raw_pair(name: str, value: str) -> tuple[bytes, bytes]:
    """Return an attribute as a request would carry it. Raises ValueError if none could."""
    if value[:1] == "#" and re.fullmatch("#[0-9a-f]{8}", value):
        raise ValueError(f"{quoted(value)} is a masked value; give the real one")
    if name == "client_ip" and value and address(_raw(value).split(b",")[-1]) == UNKNOWN:
        hint = "; for a network, use the rules' access list" if "/" in value else ""
        raise ValueError(f"{quoted(value)} is not one address{hint}")
    return _raw(name), _raw(value)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _needs(limits: list[Limit]) -> str:
    needs = [
        each.label if each.per is None else " and ".join(name.decode() for name in each.per)
        for each in limits
        if each.per != ()
    ]
    if not needs:
        return "everyone shares the bucket, so name the limit and give no attributes"
    return "give " + listing(dict.fromkeys(needs), ", or ")
