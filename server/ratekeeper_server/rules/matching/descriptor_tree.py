"""Matches Envoy's descriptors against a tree, as envoyproxy/ratelimit does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

from ratekeeper_server.model import LENGTHS, TAKE, Algorithm, Charge, Limit, Response, join
from ratekeeper_server.rules.files.descriptor_spec import Descriptor as DescriptorSpec
from ratekeeper_server.rules.files.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.files.spec import line_of
from ratekeeper_server.rules.files.yaml_reader import with_types
from ratekeeper_server.rules.matching.charges import Match
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.attributes import AttributeReader, Pairs
from ratekeeper_server.rules.values.conditions import Privilege
from ratekeeper_server.rules.values.patterns import Patterns
from ratekeeper_server.text import quoted


class Entry(Protocol):
    @property
    def key(self) -> bytes: ...
    @property
    def value(self) -> bytes: ...


Branch: TypeAlias = tuple[tuple[bytes, bytes], ...]
"""A node's key and value as the file has them, after those of the nodes above it."""


class _Pair(NamedTuple):
    key: bytes
    value: bytes


@dataclass(frozen=True, slots=True)
class Rule:
    limit: Limit | None = None
    unlimited: bool = False
    replaces: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    # Who may use the reserve, and the rule that includes it.
    reserve: "tuple[AttributeReader, Privilege, Rule] | None" = None


NO_RULE: Final = Rule()


@dataclass(slots=True)
class _Node:
    rule: Rule = NO_RULE
    position: int = 0
    shared_as: tuple[bytes, bytes] | None = None  # the entry under which all its matches count
    by_value: dict[tuple[bytes, bytes], "_Node"] = field(default_factory=dict)
    by_key: dict[bytes, "_Node"] = field(default_factory=dict)  # those that take any value
    wildcards: "Patterns[_Node] | None" = None

    def wildcard_for(self, key: bytes, value: bytes) -> "_Node | None":
        assert self.wildcards
        found = self.wildcards.matching(key + b"\0" + value)
        return min(found, key=lambda node: node.position, default=None)


class DescriptorTree:
    def __init__(self, spec: DescriptorFile, file: str, document: Any) -> None:
        self._domain = spec.domain.encode()
        self.any_replaces = False
        self.is_plain = True  # no limit delays a request or has a response of its own
        self.limits: list[Limit] = []
        self._root = _Node()
        self.add(spec, file, document)

    def add(self, spec: DescriptorFile, file: str, document: Any) -> None:
        """Raises RulesError."""
        problems: list[Problem] = []

        def report(path: tuple[int | str, ...], message: str) -> None:
            problems.append(Problem(file, line_of(document, path), message))

        self._grow(self._root, spec.descriptors, (), report, ())
        if problems:
            raise RulesError(*problems)

    def _grow(
        self,
        parent: _Node,
        specs: list[DescriptorSpec],
        path: tuple[int | str, ...],
        report: Callable[[tuple[int | str, ...], str], None],
        above: tuple[DescriptorSpec, ...],
    ) -> None:
        for position, spec in enumerate(specs):
            here = (*path, "descriptors", position)
            key, value = entry = spec.key.encode(), spec.value.encode()
            if entry in parent.by_value or (not value and key in parent.by_key):
                what = f"the value {quoted(spec.value)}" if value else "no value"
                report(here, f"the key {quoted(spec.key)} with {what} is here twice; remove one")
            order = len(parent.by_value) + len(parent.by_key)
            levels = (*above, spec)
            node = _Node(self._rule(spec, levels), order, entry if spec.share_threshold else None)
            if value:
                parent.by_value[entry] = node
            else:
                parent.by_key[key] = node
            if spec.is_wildcard:
                parent.wildcards = parent.wildcards or Patterns()
                parent.wildcards.add(key + b"\0" + (value or b"*"), node)
            self._grow(node, spec.descriptors, here, report, levels)

    def _rule(self, spec: DescriptorSpec, levels: tuple[DescriptorSpec, ...]) -> Rule:
        settings = spec.rate_limit
        if settings is None:
            return NO_RULE
        replaces = tuple(replaced.name for replaced in settings.replaces)
        self.any_replaces |= bool(replaces)
        if settings.unlimited:
            return Rule(unlimited=True, replaces=replaces)
        rate = settings.stated_rate()
        is_window = settings.unit and settings.chosen_algorithm() is Algorithm.fixed_window
        limit, whole = settings.compile(
            _counter(self._domain, rate.period_us if rate and is_window else 0),
            name=settings.name,
            domain=self._domain.decode(),
            label=" ".join(_level(each, "=") for each in levels),
            levels=tuple(_level(each, "_") for each in levels),
            per=None,
            shadow=spec.shadow_mode,
            quota=spec.quota_mode,
            peer=settings.is_peer,
        )
        self.limits.append(whole)
        self.is_plain &= (
            limit.response == Response() and limit.algorithm is not Algorithm.leaky_bucket
        )
        rule = Rule(whole, False, replaces, with_types(spec.metadata))
        if settings.reserve:
            when = settings.reserve.when
            return replace(
                rule, limit=limit, reserve=(AttributeReader(when), Privilege(when), rule)
            )
        return rule

    def match(
        self, entries: Sequence[Entry], trail: list[_Node] | None = None
    ) -> tuple[Rule, bytes]:
        """A descriptor's rule, and whose count it is. `trail` gets the nodes on the way."""
        node = self._root
        subject = b""
        for entry in entries:
            key, value = entry.key, entry.value
            child = node.by_value.get((key, value)) if node.by_value else None
            if child is None and node.wildcards:
                child = node.wildcard_for(key, value)
                if child and child.shared_as:
                    key, value = child.shared_as
            if child is None:
                child = node.by_key.get(key)
                if child is None:
                    return NO_RULE, b""
            node = child
            if trail is not None:
                trail.append(node)
            subject += LENGTHS[len(key)] + key + LENGTHS[len(value)] + value  # `join`, but faster
        return node.rule, subject

    def override(self, entries: Sequence[Entry], count: int, period_us: int) -> tuple[Rule, bytes]:
        """As `match`, for a descriptor that brings its own limit."""
        subject = join(*[part for entry in entries for part in (entry.key, entry.value)])
        return _override(self._domain, count, period_us), subject

    def with_reserve(self, rule: Rule, pairs: Pairs) -> Rule:
        """The rule as a request with these entries meets it."""
        if rule.reserve:
            reader, privilege, whole = rule.reserve
            return whole if privilege.is_met(reader.read(pairs)) else rule
        return rule

    def matches(self, pairs: list[tuple[bytes, bytes]], may_deny: bool = True) -> list[Match]:
        """For a caller with attributes: they are the entries of one descriptor."""
        rule, subject = self.match(list(map(_Pair._make, pairs)))
        limit = self.with_reserve(rule, pairs).limit
        return [(limit, subject)] if limit else []

    def owned_by(self, pairs: list[tuple[bytes, bytes]], name: str | None) -> Iterator[Match]:
        return (each for each in self.matches(pairs) if name in (None, each[0].label, each[0].name))

    def charges(self, descriptors: list[list[tuple[bytes, bytes]]]) -> list[Charge]:
        """What Envoy would be charged for these descriptors, for `explain` and `replay`."""
        rules, charges = [], []
        for pairs in descriptors:
            rule, subject = self.match(list(map(_Pair._make, pairs)))
            if rule.reserve:
                rule = self.with_reserve(rule, [pair for each in descriptors for pair in each])
            rules.append(rule)
            if limit := rule.limit:
                charges.append((limit, subject, limit.fixed_cost or 1, TAKE))
        return without_replaced(rules, charges)[1] if self.any_replaces else charges

    def branches(self) -> dict[Branch, Rule]:
        return {branch: node.rule for branch, node in _below(self._root, ())}

    def walk(self, pairs: Pairs) -> Branch:
        """As far down as these entries lead."""
        trail = [self._root]
        self.match(list(map(_Pair._make, pairs)), trail)
        return next((branch for branch, node in _below(self._root, ()) if node is trail[-1]), ())


def _below(parent: _Node, above: Branch) -> Iterator[tuple[Branch, _Node]]:
    children = parent.by_value | {(key, b""): node for key, node in parent.by_key.items()}
    for entry, node in sorted(children.items(), key=lambda child: child[1].position):
        yield (*above, entry), node
        yield from _below(node, (*above, entry))


def _level(spec: DescriptorSpec, joint: str) -> str:
    return f"{spec.key}{joint}{spec.value}" if spec.value else spec.key


def _counter(domain: bytes, window_us: int) -> bytes:
    # The entries decide the rule, so they are all that tells counters apart. Only the window
    # is added: an override shares the count of a rule with the same unit.
    return join(b"descriptors", domain, b"%d" % window_us)


@lru_cache(maxsize=4096)
def _override(domain: bytes, count: int, period_us: int) -> Rule:
    limit = Limit(
        counter=_counter(domain, period_us),
        algorithm=Algorithm.fixed_window,
        size=count,
        count=count,
        period_us=period_us,
        per=None,
        count_denied=True,
        peer=True,
    )
    return Rule(limit)


def without_replaced(rules: list[Rule], charges: list[Charge]) -> tuple[list[Rule], list[Charge]]:
    names = {name for rule in rules for name in rule.replaces}
    return (
        [NO_RULE if rule.limit and rule.limit.name in names else rule for rule in rules],
        [charge for charge in charges if charge[0].name not in names],
    )
