"""Matches a request's attributes against a list of limits.

Gateways send the same few descriptors again and again, so the frequent ones are read once. A
reading is its part in the request's shape, and its buckets.
The limits are then chosen once for each shape.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Final

from ratekeeper_server.charges import TAKE, Charge, Charges, by_column
from ratekeeper_server.memo import ACCOUNTS, CALLERS, NAMES, PLANS, Memo
from ratekeeper_server.model import LENGTHS, join
from ratekeeper_server.rules.files.limit_spec import LimitFile
from ratekeeper_server.rules.matching.account_rules import AccountRules
from ratekeeper_server.rules.matching.list_rules import ListRule, compile_rules
from ratekeeper_server.rules.matching.matcher import (
    NO_ACCOUNTS,
    Accounts,
    Bucket,
    Decoder,
    Denied,
    Match,
    Matcher,
    Reads,
    Terms,
    find_account,
    size_of,
    unpack_account,
)
from ratekeeper_server.rules.matching.selection import (
    FIRST_BUCKETS,
    Fact,
    Selection,
    Selector,
    Shape,
    Sign,
    joint_access,
)
from ratekeeper_server.rules.problems import Problem
from ratekeeper_server.rules.values.addresses import UNKNOWN, Network
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    INNER_PATH,
    STATED_CLIENT_IP,
    AttributeReader,
    Attributes,
    Pair,
    Pairs,
)
from ratekeeper_server.rules.values.templates import Template, shared_name

type _Reading = tuple[Shape, tuple[bytes, ...]]
"""A part's reading is what it adds to a request's shape, and to its buckets."""

type _AccountReading = tuple[bytes, bytes, Shape, tuple[bytes, ...]]
"""An account's reading follows its id, and the packed attributes from which it was made."""

type _Stated = tuple[set[bytes], tuple[int, int]]
"""A descriptor states an action and a cost for the attributes that it carries."""

_PATH: Final = b"path"
_PATHS: Final = _PATH, INNER_PATH
_STORED: Final = Sign.STORED  # Reading an enum's member is slow.


class _ReadNames(Memo[bytes, bool]):
    """Says whether a reader reads the attribute of each name."""

    __slots__ = ("_reader",)

    def __init__(self, reader: AttributeReader) -> None:
        super().__init__(NAMES)
        self._reader = reader

    def __missing__(self, name: bytes) -> bool:
        return self.keep(name, self._reader.reads(name), 150 + len(name))


class LimitList(Matcher):
    """The matcher for a rule file with `limits`."""

    def __init__(
        self,
        spec: LimitFile,
        file: str,
        document: Any,
        read_list: Callable[[str], Iterable[Network]],
        warnings: list[Problem],
    ) -> None:
        def networks(sources: list[Network | str]) -> Iterator[Network]:
            for source in sources:
                yield from read_list(source) if isinstance(source, str) else [source]

        self.rules = compile_rules(spec, file, document, warnings)
        self.limits = [rule.limit for rule in self.rules]
        self.cost_names = frozenset(limit.counts for limit in self.limits)
        by = spec.accounts.by if spec.accounts else b""
        self.responses = frozenset(limit.response for limit in self.limits)
        self.has_access_list = bool(spec.access)
        self.denies_some = any(item.deny for item in spec.access)
        self.has_trusted_proxies = bool(spec.trusted_proxies)
        self.client_ip_header = spec.client_ip_header
        # Each item has its verdict, and its networks or the paths of the files that list them.
        self.access = [
            (next(iter(item.model_fields_set)), item.allow + item.deny + item.exempt)
            for item in spec.access
        ]
        self._selector = Selector(
            self.rules, [(verdict, networks(sources)) for verdict, sources in self.access], by
        )
        names = {name for rule in self.rules for name in rule.names}
        names |= {by} if by else set()
        names |= {CLIENT_IP} if spec.access else set()
        for_preflights: set[bytes] = set()  # OPTIONS requests may be counted by their address.
        if any(rule.per and CLIENT_IP not in rule.per for rule in self.rules):
            for_preflights = {b"method", CLIENT_IP} - names
        names |= for_preflights
        self._names = names
        self._reader = AttributeReader(
            names,
            networks(spec.trusted_proxies),
            spec.ipv4_prefix,
            spec.ipv6_prefix,
            spec.client_ip_header,
            _named_paths(self.rules),
            _templates(self.rules),
        )
        self.reads = Reads.of(self._reader.needs, self._reader.needs - for_preflights)
        self.accounts = None
        if by:
            days = frozenset(rule.starts for rule in self.rules)
            self.accounts = AccountRules(by, join(spec.domain.encode(), by), days, self._reader)
        self._tests = defaultdict(list, self._selector.tests)
        self._readings = Memo[Hashable, _Reading](CALLERS)
        self._account_readings = Memo[bytes, _AccountReading](ACCOUNTS)
        self._is_read = _ReadNames(self._reader)
        self._selections = Memo[Shape, Selection](PLANS)

    def match(
        self,
        parts: Sequence[Hashable],
        decode: Decoder | None,
        cost: int,
        may_deny: bool = True,
        accounts: Accounts = NO_ACCOUNTS,
    ) -> Match:
        """Find a request's charges. All its descriptors together are its attributes."""
        facts: list[bytes | Fact] = []
        buckets = [*FIRST_BUCKETS]
        readings, has_terms = self._readings, False
        if not decode:  # A gateway passes on many headers that no rule reads.
            parts = self._among_read(parts)
        for part in parts:
            if reading := readings.get(part):
                facts += reading[0]
                buckets += reading[1]
            elif self._read(part, decode, facts, buckets):
                has_terms = True
        shape = tuple(facts)
        selection = self._selections.get(shape) or self._select(shape)
        if selection.callers and self._add_account(selection.callers, accounts, facts, buckets):
            shape = tuple(facts)
            selection = self._selections.get(shape) or self._select(shape)
        if has_terms:
            stated = [self._terms_of(part, decode, cost) for part in parts]
            may_deny = may_deny and all(action == TAKE for _, (action, _) in stated)
        if selection.access == "deny" and may_deny:
            raise Denied(self._denied_address(parts, decode))
        if pick := selection.pick:
            plan = selection.plan
            charges = plan, pick(buckets), plan.unit_costs if cost == 1 else plan.costs(cost)
        else:
            charges = selection.charges(buckets, cost)
        return self._on_terms(charges, stated, cost) if has_terms else charges, None

    def _read(
        self, part: Any, decode: Decoder | None, facts: list[bytes | Fact], buckets: list[bytes]
    ) -> Terms | None:
        """Add a part's values to a request's facts and buckets, and return its terms, if any."""
        entries, terms = decode(part) if decode else ((part,), None)
        first_fact, first_bucket, name = len(facts), len(buckets), b""
        for key, text in entries:
            for name, seen, bucket in self._reader.values(key, text):
                facts.append(name)
                for test in self._tests[name]:
                    facts += test(seen)
                if not bucket and name != _PATH:
                    facts.append(Sign.EMPTY)
                buckets.append(LENGTHS[len(bucket)] + bucket)  # This is `join`, but faster.
        # Paths seldom repeat, nor do the values that no rule reads, such as a request's id.
        if name and key not in _PATHS and not terms and not CALLERS.is_spent():
            reading = tuple(facts[first_fact:]), tuple(buckets[first_bucket:])
            size = 200 + 50 * len(reading[0]) + sum(map(len, reading[1])) + size_of(part)
            self._readings.keep(part, reading, size)
        return terms

    def _denied_address(self, parts: Sequence[Any], decode: Decoder | None) -> int:
        """Read the address again, since its bucket may stand for a whole network."""
        pairs = [pair for part in parts for pair in decode(part)[0]] if decode else parts
        own = self._reader.read([pair for pair in pairs if pair[0].lower() not in _PATHS])
        addresses = [int(number) for _, number, _ in own.get(CLIENT_IP, ())]
        items = zip(addresses, map(self._selector.access_item, addresses), strict=True)
        return next((each for each, item in items if item and item[1] == "deny"), UNKNOWN)

    def _among_read(self, pairs: Sequence[Any]) -> list[Pair]:
        is_read = self._is_read
        return [pair for pair in pairs if is_read[pair[0]]]

    def _add_account(
        self,
        callers: Sequence[int],
        accounts: Accounts,
        facts: list[bytes | Fact],
        buckets: list[bytes],
    ) -> bool:
        """Add the attributes that are stored for these callers, and return whether any are."""
        assert self.accounts
        scope = self.accounts.scope
        if len(callers) > 1:
            names = {buckets[position].partition(b":")[2] for position in callers}
            stored = _joined([find_account(accounts, scope, each) for each in sorted(names)])
            self._read_stored(stored, facts, buckets)
            return bool(stored)
        caller = buckets[callers[0]]
        if known := self._account_readings.get(caller):
            account_id, packed, own_facts, own_buckets = known
            if accounts.packed.get(account_id) is packed:  # The account has not changed since.
                facts += own_facts
                buckets += own_buckets
                return True
        account_id = accounts.id_of(scope, caller.partition(b":")[2])
        if not (found := accounts.packed.get(account_id)):
            return False
        first_fact, first_bucket = len(facts), len(buckets)
        self._read_stored(unpack_account(found), facts, buckets)
        if not ACCOUNTS.is_spent():
            reading = account_id, found, tuple(facts[first_fact:]), tuple(buckets[first_bucket:])
            self._account_readings.keep(caller, reading, 400 + len(caller) + 2 * len(found))
        return True

    def _read_stored(
        self, stored: tuple[Pair, ...], facts: list[bytes | Fact], buckets: list[bytes]
    ) -> None:
        facts.append(_STORED)
        for pair in stored:
            name, value = pair
            if name not in self._names:
                continue
            # There are as many organisations as callers, and their readings would crowd the memo.
            if value and not self._tests[name]:
                facts.append(name)
                buckets.append(LENGTHS[len(value)] + value)
            elif reading := self._readings.get(pair):
                facts += reading[0]
                buckets += reading[1]
            else:
                self._read(pair, None, facts, buckets)

    def _terms_of(self, part: Any, decode: Decoder | None, usual_cost: int) -> _Stated:
        facts: list[bytes | Fact] = []
        action, cost, _ = self._read(part, decode, facts, []) or Terms()
        names = {shared_name(each) for each in facts if isinstance(each, bytes)}
        names |= {CLIENT_IP} if STATED_CLIENT_IP in names else set()
        return names, (action, usual_cost if cost is None else cost)

    def _select(self, shape: Shape) -> Selection:
        selection = self._selector.select(shape)
        size = 300 + 16 * len(shape) + (16 if selection.pick else 400) * len(selection.plan.limits)
        return self._selections.keep(shape, selection, size)

    def _on_terms(self, charges: Charges, stated: list[_Stated], usual_cost: int) -> Charges:
        """Charge each limit as the descriptors that carry its attributes say.

        Those are the attributes of its `when` or, without one, of its `per`.
        """
        is_afterwards = any(action != TAKE for _, (action, _) in stated)
        found: list[Charge] = []
        for limit, subject in zip(charges[0].limits, charges[1], strict=True):
            rule = self.rule_named(limit.name)
            wanted = rule.when or rule.per
            own = [terms for names, terms in stated if not wanted or not names.isdisjoint(wanted)]
            action, cost = max(own, default=(TAKE, usual_cost))
            if limit.follows_cost if action != TAKE else not is_afterwards:
                found.append(
                    (
                        limit,
                        subject,
                        limit.price(cost) if action else limit.price_at_check(cost),
                        action,
                    )
                )
        return by_column(found)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {limit.name: number for number, limit in enumerate(self.limits)}

    def rule_named(self, name: str) -> ListRule:
        return self.rules[self._numbers[name]]

    def owned_by(
        self, pairs: list[Pair], name: str | None, accounts: Accounts = NO_ACCOUNTS
    ) -> Iterator[Bucket]:
        """Find the attributes' buckets, in the limits whose `when` they do not rule out."""
        facts: list[bytes | Fact] = []
        buckets = [*FIRST_BUCKETS]
        for pair in pairs:
            self._read(pair, None, facts, buckets)
        if callers := self._selector.callers(tuple(facts)):
            self._add_account(callers, accounts, facts, buckets)
        named = [self._numbers[name]] if name in self._numbers else []
        numbers = range(len(self.rules)) if name is None else named
        return self._selector.owned(tuple(facts), buckets, numbers)

    def attributes(self, pairs: Pairs, accounts: Accounts = NO_ACCOUNTS) -> Attributes:
        """Return a request's attributes as the rules read them, for people to see."""
        sent = self._reader.read(pairs)
        if not self.accounts:
            return sent
        callers = sorted({bucket for _, _, bucket in sent.get(self.accounts.by, ())})
        stored = _joined([find_account(accounts, self.accounts.scope, each) for each in callers])
        return sent | self._reader.read(stored)

    def access_items(self, attributes: Attributes) -> list[tuple[int, str] | None]:
        """For each of the client's addresses, return the first item of `access` that covers it."""
        addresses = [int(number) for _, number, _ in attributes.get(CLIENT_IP, ())] or [UNKNOWN]
        return list(map(self._selector.access_item, addresses))

    def access_verdict(self, attributes: Attributes) -> str:
        """Return what `access` says of a request: allow, deny or exempt."""
        items = self.access_items(attributes)
        return joint_access({item[1] if item else "allow" for item in items})


def _joined(accounts: list[tuple[Pair, ...] | None]) -> tuple[Pair, ...]:
    """Join several accounts. An attribute that one lacks is empty, so it grants nothing."""
    found = [dict(each) for each in accounts if each is not None]
    names = sorted({name for each in found for name in each})
    return tuple(dict.fromkeys((name, each.get(name, b"")) for each in found for name in names))


def _templates(rules: list[ListRule]) -> list[Template]:
    conditions = (each for r in rules for each in (r.when, r.unless, r.reserved_for, *r.cases))
    choices = {choice for each in conditions for choice in each.get(_PATH, ())}
    return [choice for choice in choices if isinstance(choice, Template)]


def _named_paths(rules: list[ListRule]) -> set[bytes]:
    """Return the paths in a `when` of the limits that are `per` path."""
    choices = (each for rule in rules if _PATH in rule.per for each in rule.when.get(_PATH, ()))
    return {each.rstrip(b"/") for each in choices if isinstance(each, bytes) and b"*" not in each}
