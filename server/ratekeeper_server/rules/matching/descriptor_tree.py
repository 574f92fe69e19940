"""Matches Envoy's descriptors against a tree, as envoyproxy/ratelimit does."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Final

from ratekeeper_server.charges import TAKE, Charge, Plan, by_column, plan_of
from ratekeeper_server.memo import CALLERS, PLANS, Memo
from ratekeeper_server.model import LENGTHS, Algorithm, Limit, join
from ratekeeper_server.rules.files.descriptor_spec import Descriptor as DescriptorSpec
from ratekeeper_server.rules.files.descriptor_spec import DescriptorFile
from ratekeeper_server.rules.files.spec import line_of
from ratekeeper_server.rules.files.yaml_reader import with_types
from ratekeeper_server.rules.matching.matcher import (
    NO_ACCOUNTS,
    NO_RULE,
    Accounts,
    Bucket,
    Decoder,
    DescriptorRule,
    Match,
    Matcher,
    Reads,
    Terms,
    plain_descriptor,
    size_of,
)
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.attributes import Pair, Pairs
from ratekeeper_server.rules.values.conditions import Privilege
from ratekeeper_server.rules.values.patterns import Patterns
from ratekeeper_server.text import quoted

type Branch = tuple[Pair, ...]
"""A branch is a node's key and value as the file has them, after those of the nodes above it."""

type _Reading = tuple[DescriptorRule, bytes, Terms | None]
"""A descriptor's reading is its rule and its subject, with terms unless the usual ones apply."""


@dataclass(slots=True)
class _Node:
    rule: DescriptorRule = NO_RULE
    position: int = 0
    shared_as: tuple[bytes, bytes] | None = None  # the entry under which all its matches count
    by_value: dict[tuple[bytes, bytes], _Node] = field(default_factory=dict)
    by_key: dict[bytes, _Node] = field(default_factory=dict)  # those that take any value
    wildcards: Patterns[_Node] | None = None

    def wildcard_for(self, key: bytes, value: bytes) -> _Node | None:
        assert self.wildcards
        found = self.wildcards.matching(key + b"\0" + value)
        return min(found, key=lambda node: node.position, default=None)


_NOWHERE: Final = _Node()


class DescriptorTree(Matcher):
    """The matcher for a rule file with `descriptors`."""

    def __init__(self, spec: DescriptorFile, file: str, document: Any) -> None:
        self._domain = spec.domain.encode()
        self._readings = Memo[Hashable, _Reading](CALLERS)
        self._plans = Memo[tuple[DescriptorRule, ...], Plan](PLANS)
        self.cost_names = frozenset[str]()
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
        # Without these four, a middleware's request could match a branch that it is too long for.
        usual = b"client_ip", b"method", b"path", b"host"
        keys = [branch[-1][0] for branch in self.branches()]
        self.reads = Reads.of([*usual, *keys], keys)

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

    def _rule(self, spec: DescriptorSpec, levels: tuple[DescriptorSpec, ...]) -> DescriptorRule:
        settings = spec.rate_limit
        if settings is None:
            return NO_RULE
        replaces = tuple(replaced.name for replaced in settings.replaces)
        if settings.unlimited:
            return DescriptorRule(unlimited=True, replaces=replaces)
        rate = settings.stated_rate()
        is_window = settings.unit and settings.chosen_algorithm() is Algorithm.fixed_window
        limit, with_reserve = settings.compile(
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
        self.limits.append(with_reserve)
        rule = DescriptorRule(with_reserve, False, replaces, with_types(spec.metadata))
        if settings.reserve:
            return replace(rule, limit=limit, reserve=(Privilege(settings.reserve.when), rule))
        return rule

    def match(
        self,
        parts: Sequence[Hashable],
        decode: Decoder | None,
        cost: int,
        may_deny: bool = True,
        accounts: Accounts = NO_ACCOUNTS,
    ) -> Match:
        """Find each descriptor's rule. Attributes are taken for the entries of one descriptor."""
        if decode is None:
            parts, decode = [tuple(parts)], plain_descriptor
        rules, subjects, is_usual = [], [], True
        for part in parts:
            rule, subject, terms = self._readings.get(part) or self._read(part, decode)
            rules.append(rule)
            if rule.limit:
                subjects.append(subject)
            if terms:
                is_usual = False
        if not is_usual:
            return self._match_with_terms(parts, decode, cost)
        shape = tuple(rules)
        plan = self._plans.get(shape) or self._plan(shape)
        return (plan, subjects, plan.unit_costs if cost == 1 else plan.costs(cost)), shape

    def _plan(self, rules: tuple[DescriptorRule, ...]) -> Plan:
        plan = plan_of(tuple([rule.limit for rule in rules if rule.limit]))
        return self._plans.keep(rules, plan, 150 + 8 * len(rules))

    def _match_with_terms(self, parts: Sequence[Hashable], decode: Decoder, cost: int) -> Match:
        """Match descriptors that state their own terms, or whose rules depend on the others."""
        readings = [self._readings.get(part) or self._read(part, decode) for part in parts]
        replaced = {name for rule, _, _ in readings for name in rule.replaces}
        entries = None
        rules: list[DescriptorRule] = []
        charges: list[Charge] = []
        for rule, subject, terms in readings:
            if rule.reserve:
                entries = entries or [entry for part in parts for entry in decode(part)[0]]
                privilege, with_reserve = rule.reserve
                rule = with_reserve if privilege.is_met(entries) else rule
            action, own_cost, _ = terms or Terms()
            own_cost = cost if own_cost is None else own_cost
            if limit := rule.limit:
                if limit.name in replaced or not (action == TAKE or limit.follows_cost):
                    rule = NO_RULE
                else:
                    charges.append((limit, subject, limit.price(own_cost), action))
            rules.append(rule)
        return by_column(charges), rules

    def _read(self, part: Hashable, decode: Decoder) -> _Reading:
        entries, terms = decode(part)
        if terms and terms.rate:
            rule = _own_rule(self._domain, *terms.rate)
            subject = join(*[text for entry in entries for text in entry])
        else:
            node, subject = self._descend(entries)
            rule = node.rule
            if rule.reserve or rule.replaces:
                terms = terms or Terms()
        if (len(entries) == 1 and not self._root.wildcards) or CALLERS.is_spent():
            return rule, subject, terms  # One entry is read as quickly as it is found in a memo.
        return self._readings.keep(part, (rule, subject, terms), 200 + len(subject) + size_of(part))

    def _descend(self, entries: Pairs) -> tuple[_Node, bytes]:
        """Return the node that these entries lead to, and their subject."""
        node = self._root
        subject = b""
        for entry in entries:
            key, value = entry
            child = node.by_value.get(entry) if node.by_value else None
            if child is None and node.wildcards:
                child = node.wildcard_for(key, value)
                if child and child.shared_as:
                    key, value = child.shared_as
            if child is None:
                child = node.by_key.get(key)
                if child is None:
                    return _NOWHERE, b""
            node = child
            subject += LENGTHS[len(key)] + key + LENGTHS[len(value)] + value  # `join`, but faster
        return node, subject

    def owned_by(
        self, pairs: list[Pair], name: str | None, accounts: Accounts = NO_ACCOUNTS
    ) -> Iterator[Bucket]:
        (plan, subjects, _), _ = self.match(pairs, None, 1)
        for limit, subject in zip(plan.limits, subjects, strict=True):
            if name in (None, limit.label, limit.name):
                yield limit, subject

    def branches(self) -> dict[Branch, DescriptorRule]:
        return {branch: node.rule for branch, node in _below(self._root, ())}

    def walk(self, pairs: Sequence[Pair]) -> Branch:
        """Return the branch as far down as these entries lead."""
        reached = (self._descend(pairs[:depth])[0] for depth in range(len(pairs), -1, -1))
        last = next(node for node in reached if node is not _NOWHERE)
        return next((branch for branch, node in _below(self._root, ()) if node is last), ())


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
def _own_rule(domain: bytes, count: int, period_us: int) -> DescriptorRule:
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
    return DescriptorRule(limit)
