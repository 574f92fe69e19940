"""Chooses the limits for all requests of one shape.

A request's shape is what the rules can tell of it, without the values that only name its buckets.
Each value adds its attribute's name to the shape, and then the facts that hold of it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import itemgetter
from typing import Any, Final, TypeAlias

from ratekeeper_server.charges import Charges, plan_of
from ratekeeper_server.model import MAX_CHARGES, Limit
from ratekeeper_server.rules.matching.list_rules import ListRule
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.rules.values.addresses import UNKNOWN, Network, Networks
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    STATED_CLIENT_IP,
    believe_stated_client,
)
from ratekeeper_server.rules.values.conditions import Index, Listing, Listings


class Sign(Enum):
    """A fact about a value that no condition states."""

    EMPTY = auto()
    PREFLIGHT = auto()  # The value is the method OPTIONS.

    __hash__ = object.__hash__  # An enum's own is slow.


Fact: TypeAlias = Listing | Sign | int
"""A fact is the listing of a choice that a value meets, a sign, or a position in `access`."""
Shape: TypeAlias = tuple[bytes | Fact, ...]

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


class Selection:
    """The limits that apply to the requests of one shape."""

    __slots__ = ("_choices", "access", "pick", "plan")

    def __init__(self, access: str, choices: list[_Choice]) -> None:
        self.access = access  # It is allow, deny or exempt.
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
        values = [bucket.partition(b":")[2] for bucket in buckets]
        limits, subjects = [], []
        for each in self._choices:
            for subject in each.rule.subjects([[values[at] for at in own] for own in each.columns]):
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


class Selector:
    """Knows the facts of each value, and the selection for each shape."""

    def __init__(self, rules: list[ListRule], access: list[tuple[str, Iterable[Network]]]) -> None:
        self._rules = rules
        self._when = Index([rule.when for rule in rules], grants=False)
        # The nth rule's `unless` has the number 2n, and its reserve's condition comes next.
        grants = [each for rule in rules for each in (rule.unless, rule.reserved_for)]
        self._grants = Index(grants, grants=True)
        self._verdicts = [verdict for verdict, _ in access]
        self._access = Networks(
            (network, position) for position, (_, listed) in enumerate(access) for network in listed
        )
        # For each attribute, these give the facts of a value.
        self.tests: dict[bytes, list[Callable[[Any], Sequence[Fact]]]] = {
            b"method": [_method_signs]
        }
        for index in self._when, self._grants:
            for name, lookup in index.lookups.items():
                self.tests.setdefault(name, []).append(lookup.find)
        if access:
            self.tests.setdefault(CLIENT_IP, []).append(self._access.covering)
        self.tests[STATED_CLIENT_IP] = self.tests.get(CLIENT_IP, [])

    def access_item(self, address: int) -> tuple[int, str] | None:
        """Return the position and verdict of the first item of `access` that covers an address."""
        position = min(self._access.covering(address), default=None)
        return None if position is None else (position, self._verdicts[position])

    def select(self, shape: Shape) -> Selection:
        values = _values_in(shape)
        access = self._access_verdict(values.get(CLIENT_IP))
        if access == "exempt":
            return Selection(access, [])
        when, grants = _listings(values, self._when), _listings(values, self._grants)
        methods = values.get(b"method")
        is_preflight = bool(methods and all(Sign.PREFLIGHT in each.facts for each in methods))
        choices = []
        for number in self._when.met_by_any(when):
            rule = self._rules[number]
            if rule.unless and self._grants.is_met_by_all(2 * number, grants):
                continue
            has_reserve = rule.reserved_for and self._grants.is_met_by_all(2 * number + 1, grants)
            limit = rule.with_reserve if has_reserve else rule.limit
            choices.append(_Choice(rule, limit, _columns(rule, values, is_preflight)))
        return Selection(access, choices)

    def _access_verdict(self, addresses: list[_Value] | None) -> str:
        """Any address can get a request denied, but it is exempt only if all are."""
        if not self._verdicts:
            return "allow"
        covering: list[Sequence[int]] = [self._access.covering(UNKNOWN)]
        if addresses:
            covering = [[fact for fact in each.facts if type(fact) is int] for each in addresses]
        verdicts = {self._verdicts[min(each)] if each else "allow" for each in covering}
        return "deny" if "deny" in verdicts else "exempt" if verdicts == {"exempt"} else "allow"


def _values_in(shape: Shape) -> dict[bytes, list[_Value]]:
    values: dict[bytes, list[_Value]] = {}
    count = len(FIRST_BUCKETS)
    for each in shape:
        if isinstance(each, bytes):
            values.setdefault(each, []).append(value := _Value(count))
            count += 1
        else:
            value.facts.append(each)
    believe_stated_client(values)
    return values


def _listings(values: dict[bytes, list[_Value]], index: Index) -> Listings:
    return {
        name: [
            [fact for fact in each.facts if type(fact) is Listing and fact.grants is index.grants]
            for each in own
        ]
        for name, own in values.items()
        if name in index.lookups
    }


def _columns(
    rule: ListRule, values: dict[bytes, list[_Value]], is_preflight: bool
) -> list[list[int]]:
    columns = [[each.bucket for each in values.get(name, ())] or [_MISSING] for name in rule.per]
    # A browser's preflight carries no credentials, so it is counted by its address.
    if is_preflight and CLIENT_IP in values and CLIENT_IP not in rule.per:
        sent = [
            [Sign.EMPTY not in each.facts for each in values.get(name, ())] for name in rule.per
        ]
        if not all(map(any, sent)):
            columns.append([each.bucket for each in values[CLIENT_IP]])
    return columns
