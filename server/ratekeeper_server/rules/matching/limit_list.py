"""Matches a request's attributes against a list of limits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from operator import attrgetter
from typing import Any, Final

from ratekeeper_server.model import LENGTHS, MAX_CHARGES, Limit, join
from ratekeeper_server.rules.files.limit_spec import LimitFile, LimitSpec
from ratekeeper_server.rules.files.spec import line_of
from ratekeeper_server.rules.matching.charges import Denied, Match, TooLarge
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.addresses import UNKNOWN, Network, Networks
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    AttributeReader,
    Attributes,
    Pairs,
    Value,
)
from ratekeeper_server.rules.values.conditions import Index, Privilege, When
from ratekeeper_server.text import quoted

MAX_BUCKETS: Final = 16  # that one request charges in one limit, by repeating attributes
_MISSING: Final[list[Value]] = [(UNKNOWN, b"")]


@dataclass(slots=True, eq=False)
class _Rule:
    position: int
    limit: Limit
    per: tuple[bytes, ...]
    unless: Privilege | None
    reserved_for: Privilege | None
    whole: Limit  # with its reserve


_position: Final = attrgetter("position")


class LimitList:
    def __init__(
        self,
        spec: LimitFile,
        file: str,
        document: Any,
        read_list: Callable[[str], Iterable[Network]],
    ) -> None:
        _check_names(spec, file, document)

        def networks(sources: list[Network | str]) -> Iterator[Network]:
            for source in sources:
                yield from read_list(source) if isinstance(source, str) else [source]

        self._verdicts = [next(iter(item.model_fields_set)) for item in spec.access]
        self._access = Networks(
            (each, position)
            for position, item in enumerate(spec.access)
            for each in networks(item.allow + item.deny + item.exempt)
        )
        names = {CLIENT_IP} if spec.access else set()
        entries: list[tuple[When, _Rule]] = []
        for position, each in enumerate(spec.limits):
            names.update(
                each.when, each.unless, each.per, each.reserve.when if each.reserve else ()
            )
            entries.append((each.when, _rule(spec.domain, position, each)))
        self.limits = [rule.whole for _, rule in entries]
        # What tells a limit's requests from others: its `when`, or else its `per`.
        self.names_of = {
            limit: frozenset(when or rule.per)
            for when, rule in entries
            for limit in (rule.limit, rule.whole)
        }
        self.responses = frozenset(limit.response for limit in self.limits)
        self.entries = entries
        self.has_access_list = bool(spec.access)
        self._index = Index(entries)
        trusted = networks(spec.trusted_proxies)
        self._reader = AttributeReader(names, trusted, spec.ipv4_prefix, spec.ipv6_prefix)

    def matches(self, pairs: Pairs, may_deny: bool = True) -> list[Match]:
        """Raises Denied or TooLarge."""
        attributes = self._reader.read(pairs)
        if self._verdicts and self._is_exempt(attributes, may_deny):
            return []
        rules = self._index.matching(attributes)
        found = []
        for rule in sorted(rules, key=_position) if len(rules) > 1 else rules:
            if rule.unless and rule.unless.is_met(attributes):
                continue
            limit = rule.limit
            if rule.reserved_for and rule.reserved_for.is_met(attributes):
                limit = rule.whole
            subject = b""
            for name in rule.per:
                values = attributes.get(name, _MISSING)
                if len(values) > 1:
                    found += [(limit, each) for each in _subjects(rule, attributes)]
                    break
                bucket = values[0][1]
                subject += LENGTHS[len(bucket)] + bucket  # `join`, but faster
            else:
                found.append((limit, subject))
        if len(found) >= MAX_CHARGES:  # a receipt takes the last place
            found = [each for each in found if not each[0].shadow]
        if len(found) >= MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES - 1} limits that apply")
        return found

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[When, _Rule]]]:
        return {entry[1].limit.name: [entry] for entry in self.entries}

    def owned_by(self, pairs: Pairs, name: str | None) -> Iterator[Match]:
        """The buckets that these attributes name, in limits whose `when` they do not rule out."""
        attributes = self._reader.read(pairs)
        for when, rule in self.entries if name is None else self._by_name.get(name, []):
            if rule.per and all(each in attributes for each in rule.per):
                known = {each: options for each, options in when.items() if each in attributes}
                if not known or Index([(known, rule)]).matching(attributes):
                    yield from [(rule.whole, each) for each in _subjects(rule, attributes)]

    def names_in(self, pairs: Pairs) -> frozenset[bytes]:
        return frozenset(self._reader.read(pairs))

    def attributes(self, pairs: Pairs) -> Attributes:
        return self._reader.read(pairs)

    def access_items(self, attributes: Attributes) -> list[tuple[int, str]]:
        """The position and verdict of the first item of `access` that covers each address."""
        covering = [self._access.covering(int(n)) for n, _ in attributes.get(CLIENT_IP, _MISSING)]
        return [(min(each), self._verdicts[min(each)]) for each in covering if each]

    def exempts(self, attributes: Attributes) -> bool:
        return self._is_exempt(attributes, may_deny=False)

    def _is_exempt(self, attributes: Attributes, may_deny: bool) -> bool:
        exempt = True
        for number, _ in attributes.get(CLIENT_IP, _MISSING):
            positions = self._access.covering(int(number))
            verdict = self._verdicts[min(positions)] if positions else "allow"
            if verdict == "deny" and may_deny:
                raise Denied
            exempt = exempt and verdict == "exempt"
        return exempt


def _subjects(rule: _Rule, attributes: Attributes) -> list[bytes]:
    buckets = [
        sorted({bucket for _, bucket in attributes.get(name, _MISSING)}) for name in rule.per
    ]
    if prod(map(len, buckets)) > MAX_BUCKETS:
        if rule.limit.shadow:
            return []
        raise TooLarge(f"{MAX_BUCKETS} values for one limit")
    return [join(*combination) for combination in product(*buckets)]


def _rule(domain: str, position: int, spec: LimitSpec) -> _Rule:
    counter = join(b"limits", domain.encode(), spec.name.encode(), *spec.per)
    limit, whole = spec.compile(counter, spec.name, domain=domain, label=spec.name, per=spec.per)
    unless = Privilege(spec.unless) if spec.unless else None
    reserved_for = Privilege(spec.reserve.when) if spec.reserve else None
    return _Rule(position, limit, spec.per, unless, reserved_for, whole)


def _check_names(spec: LimitFile, file: str, document: Any) -> None:
    lines: dict[str, int] = {}
    problems = []
    for position, each in enumerate(spec.limits):
        line = line_of(document, ("limits", position, "name"))
        if each.name in lines:
            message = f"the name {quoted(each.name)} is also on line {lines[each.name]}; rename one"
            problems.append(Problem(file, line, message))
        lines[each.name] = line
    if problems:
        raise RulesError(*problems)
