"""Chooses the limits for all requests of one shape.

A request's shape is what the rules can tell of it, without the values that only name its buckets.
Each value adds its attribute's name to the shape, and then the facts that hold of it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate
from operator import itemgetter
from typing import Any, Final

from ratekeeper_server.charges import Charges, plan_of
from ratekeeper_server.model import MAX_CHARGES, Limit
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.files.quantities import day_of_month
from ratekeeper_server.rules.matching.list_rules import ListRule, Variant
from ratekeeper_server.rules.matching.matcher import Bucket, TooLarge
from ratekeeper_server.rules.values.addresses import UNKNOWN, Network, Networks
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    INNER_PATH,
    STATED_CLIENT_IP,
    believe_stated_client,
)
from ratekeeper_server.rules.values.conditions import Index, Listing, Listings
from ratekeeper_server.rules.values.templates import PARAM, shared_name


class Sign(Enum):
    """A fact about a value that no condition states."""

    EMPTY = auto()
    PREFLIGHT = auto()  # The value is the method OPTIONS.
    STORED = auto()  # The values that follow come from an account, and replace the request's.

    __hash__ = object.__hash__  # An enum's own is slow.


type Fact = Listing | Sign | int
"""A fact is the listing of a choice that a value meets, a sign, a day or a place in `access`."""
type Shape = tuple[bytes | Fact, ...]

# A request's buckets are a list with one for each value, as `join` gives it. These come first.
FIRST_BUCKETS: Final = b"", b"0:"
_SHARED, _MISSING = range(len(FIRST_BUCKETS))


@dataclass(slots=True)
class _Value:
    bucket: int  # This is its position among the request's buckets.
    facts: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class _Choice:
    """A limit that applies, and the positions of the buckets for each attribute of its `per`."""

    rule: ListRule
    limit: Limit
    columns: list[list[int]]

    def subjects(self, buckets: list[bytes]) -> list[bytes]:
        values = [[buckets[at].partition(b":")[2] for at in column] for column in self.columns]
        return self.rule.subjects(values)


class Selection:
    """The limits that apply to the requests of one shape."""

    __slots__ = ("_choices", "access", "callers", "pick", "plan")

    def __init__(self, access: str, choices: list[_Choice], callers: Sequence[int] = ()) -> None:
        self.access = access  # It is allow, deny or exempt.
        self.callers = callers  # These buckets name the accounts that the request may have.
        self._choices = choices
        self.plan = plan_of(tuple([each.limit for each in choices]))
        # If each limit's subject is just one of the buckets, this gives the subjects.
        self.pick: Callable[[list[bytes]], Sequence[bytes]] | None = None
        if len(choices) < MAX_CHARGES and all(map(_is_one_bucket, choices)):
            places = [each.columns[0][0] if each.columns else _SHARED for each in choices]
            # Given one position, itemgetter would return the item and not a sequence.
            few = slice(places[0], places[0] + 1) if places else slice(0)
            self.pick = itemgetter(*places) if len(places) > 1 else itemgetter(few)
            self._choices = []

    def charges(self, buckets: list[bytes], cost: int) -> Charges:
        """Return the charges of a request that has no `pick`. Raises TooLarge."""
        limits, subjects = [], []
        for each in self._choices:
            for subject in each.subjects(buckets):
                limits.append(each.limit)
                subjects.append(subject)
        if len(limits) >= MAX_CHARGES:  # A receipt takes the last place.
            subjects = [
                each for each, limit in zip(subjects, limits, strict=True) if not limit.shadow
            ]
            limits = [limit for limit in limits if not limit.shadow]
        if len(limits) >= MAX_CHARGES:
            raise TooLarge(f"{MAX_CHARGES - 1} limits that apply")
        plan = plan_of(tuple(limits))
        return plan, subjects, plan.costs(cost)


def _is_one_bucket(choice: _Choice) -> bool:
    return sum(map(len, choice.columns)) <= 1 and not choice.rule.ignore_case


def _method_signs(method: bytes | int) -> Sequence[Sign]:
    return [Sign.PREFLIGHT] if method == b"OPTIONS" else []


def _day_facts(text: bytes) -> Sequence[int]:
    try:
        return [day_of_month(text.decode())] if text else []
    except ValueError:
        notice("a request's day for `starts` is not from 1 to 31, so its month starts on the 1st")
        return []


class Selector:
    """Knows the facts of each value, and the selection for each shape."""

    def __init__(
        self, rules: list[ListRule], access: list[tuple[str, Iterable[Network]]], accounts_by: bytes
    ) -> None:
        self._rules, self._accounts_by = rules, accounts_by
        self._when = Index([rule.when for rule in rules], grants=False)
        # The nth rule's `unless` has the number 2n, and its reserve's condition comes next.
        grants = [each for rule in rules for each in (rule.unless, rule.reserved_for)]
        self._grants = Index(grants, grants=True)
        # A case may restrict a request or favour it, so it is read both ways.
        cases = [each for rule in rules for each in rule.cases]
        self._first_cases = [0, *accumulate(len(rule.cases) for rule in rules)]
        self._possible_cases = Index(cases, grants=False)
        self._certain_cases = Index(cases, grants=True)
        self._indexes = self._when, self._grants, self._possible_cases, self._certain_cases
        self._verdicts = [verdict for verdict, _ in access]
        self._access = Networks(
            (network, position) for position, (_, listed) in enumerate(access) for network in listed
        )
        # For each attribute, these give the facts of a value.
        self.tests: dict[bytes, list[Callable[[Any], Sequence[Fact]]]] = {
            b"method": [_method_signs]
        }
        for index in self._indexes:
            for name, lookup in index.lookups.items():
                self.tests.setdefault(name, []).append(lookup.find)
        if access:
            self.tests.setdefault(CLIENT_IP, []).append(self._access.covering)
        for name in {rule.starts for rule in rules if rule.starts}:
            self.tests.setdefault(name, []).append(_day_facts)
        for path in (each for rule in rules for each in rule.templates):
            for _, name in path.parameters:
                self.tests[path.own_name(name)] = self.tests.get(name, [])
        self.tests[STATED_CLIENT_IP] = self.tests.get(CLIENT_IP, [])
        self.tests[INNER_PATH] = self.tests.get(b"path", [])

    def access_item(self, address: int) -> tuple[int, str] | None:
        """Return the position and verdict of the first item of `access` that covers an address."""
        position = min(self._access.covering(address), default=None)
        return None if position is None else (position, self._verdicts[position])

    def select(self, shape: Shape) -> Selection:
        values = _values_in(shape)
        access = self._access_verdict(values.get(CLIENT_IP))
        if access == "exempt":
            return Selection(access, [])
        listings = {index: _listings(values, index) for index in self._indexes}
        methods = values.get(b"method")
        is_preflight = bool(methods and all(Sign.PREFLIGHT in each.facts for each in methods))
        choices = []
        for number in self._when.met_by_any(listings[self._when]):
            rule = self._rules[number]
            if not (rule.unless and self._grants.is_met_by_all(2 * number, listings[self._grants])):
                limit = self._limit(number, values, listings, False)
                choices.append(_Choice(rule, limit, _columns(rule, values, is_preflight)))
        return Selection(access, choices, self.callers(shape, values))

    def callers(self, shape: Shape, values: dict[bytes, list[_Value]] | None = None) -> list[int]:
        """Return the positions of the buckets that name a request's accounts."""
        named = (values or _values_in(shape)).get(self._accounts_by, ())
        return [each.bucket for each in named if Sign.EMPTY not in each.facts]

    def owned(self, shape: Shape, buckets: list[bytes], numbers: Iterable[int]) -> Iterator[Bucket]:
        """Find a caller's own buckets in those of these rules that its values do not rule out."""
        values = _values_in(shape)
        listings = {index: _listings(values, index) for index in self._indexes}
        for number in numbers:
            rule = self._rules[number]
            is_named = rule.per and all(name in values for name in rule.per)
            if is_named and self._when.is_possible(number, listings[self._when]):
                limit = self._limit(number, values, listings, True)
                for subject in _Choice(rule, limit, _columns(rule, values, False)).subjects(
                    buckets
                ):
                    yield limit, subject

    def _limit(
        self,
        number: int,
        values: dict[bytes, list[_Value]],
        listings: dict[Index, Listings],
        has_reserve: bool,
    ) -> Limit:
        """Return the variant of a rule's limit that applies to these values."""
        rule, possible, certain = self._rules[number], self._possible_cases, self._certain_cases
        if rule.reserved_for and not has_reserve:
            has_reserve = self._grants.is_met_by_all(2 * number + 1, listings[self._grants])
        first = self._first_cases[number]
        matching = [
            (case - first + 1, certain.is_met_by_all(case, listings[certain]))
            for case in range(first, first + len(rule.cases))
            if possible.is_met_by_any(case, listings[possible])
        ]
        days = [
            day for each in values.get(rule.starts, ()) for day in each.facts if type(day) is int
        ]
        return rule.variant(
            Variant(rule.strictest_cases(matching), min(days, default=1), has_reserve)
        )

    def _access_verdict(self, addresses: list[_Value] | None) -> str:
        if not self._verdicts:
            return "allow"
        covering: list[Sequence[int]] = [self._access.covering(UNKNOWN)]
        if addresses:
            covering = [[fact for fact in each.facts if type(fact) is int] for each in addresses]
        return joint_access({self._verdicts[min(each)] if each else "allow" for each in covering})


def joint_access(verdicts: set[str]) -> str:
    """Join the verdicts on a request's addresses. Any one denies it, but only all exempt it."""
    return "deny" if "deny" in verdicts else "exempt" if verdicts == {"exempt"} else "allow"


def _values_in(shape: Shape) -> dict[bytes, list[_Value]]:
    sent = values = dict[bytes, list[_Value]]()
    count = len(FIRST_BUCKETS)
    for each in shape:
        if isinstance(each, bytes):
            value = _Value(count)
            count += 1
            for name in {each, shared_name(each)}:
                values.setdefault(name, []).append(value)
        elif each is Sign.STORED:
            values = {}
        else:
            value.facts.append(each)
    values = sent | values
    believe_stated_client(values)
    _join_inner_paths(values)
    return values


def _join_inner_paths(values: dict[bytes, list[_Value]]) -> None:
    """Let a path meet the conditions that any of its names meets, and keep its one bucket.

    A path with several readings gains nothing so: its other names are then repeats of it.
    """
    if not (inner := values.pop(INNER_PATH, None)):
        return
    paths = values.setdefault(b"path", [])
    if len(paths) != 1:
        paths += inner
        return
    paths[0].facts += [fact for each in inner for fact in each.facts]
    # A template such as /{tenant}/* fits several names, and takes its parameters from the first.
    for name, own in values.items():
        if (shared := shared_name(name)) != name:
            for later in own[1:]:
                values[shared].remove(later)
            del own[1:]


def _listings(values: dict[bytes, list[_Value]], index: Index) -> Listings:
    return {
        name: [
            [fact for fact in each.facts if type(fact) is Listing and fact.owner is index.mark]
            for each in own
        ]
        for name, own in values.items()
        if name in index.lookups
    }


def _per(rule: ListRule, name: bytes, values: dict[bytes, list[_Value]]) -> Sequence[_Value]:
    """Return an attribute's values. A parameter comes from the rule's own paths, if it can."""
    if name.startswith(PARAM):
        own = [each for path in rule.templates for each in values.get(path.own_name(name), ())]
        return own or values.get(name, ())
    return values.get(name, ())


def _columns(
    rule: ListRule, values: dict[bytes, list[_Value]], is_preflight: bool
) -> list[list[int]]:
    columns = [
        [each.bucket for each in _per(rule, name, values)] or [_MISSING] for name in rule.per
    ]
    # A browser's preflight carries no credentials, so it is counted by its address.
    if is_preflight and CLIENT_IP in values and CLIENT_IP not in rule.per:
        sent = [
            [Sign.EMPTY not in each.facts for each in values.get(name, ())] for name in rule.per
        ]
        if not all(map(any, sent)):
            columns.append([each.bucket for each in values[CLIENT_IP]])
    return columns
