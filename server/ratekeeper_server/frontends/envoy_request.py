"""Turns a RateLimitRequest's descriptors into charges, for each rule form."""

from typing import Final, NamedTuple

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor
from ratekeeper_server.frontends.envoy_reply import UNIT_LENGTHS_US
from ratekeeper_server.model import FORCE, MAX_COST, REFUND, TAKE, UNITS_US, Charge
from ratekeeper_server.rules.matching.charges import adjusting, taking
from ratekeeper_server.rules.matching.descriptor_tree import (
    NO_RULE,
    DescriptorTree,
    Rule,
    without_replaced,
)
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.store.leases import read_lease_id

MARK: Final = b"ratekeeper."
_LEASE: Final = MARK + b"lease"
_SETTLE: Final = MARK + b"settle"
_LONGEST_US: Final = 100 * UNITS_US["year"]


class NoUnit(Exception):
    pass


class Marks(NamedTuple):
    """What marks Envoy's end-of-stream calls."""

    holds: list[bytes]  # to release
    releases: int  # descriptors that did only that
    settled: list[int]  # positions of the descriptors to settle


NO_MARKS: Final = Marks([], 0, [])


def take_marks(descriptors: list[RateLimitDescriptor]) -> Marks:
    """Removes the marks from the descriptors."""
    holds, releases, settled = [], 0, []
    for position, descriptor in enumerate(descriptors):
        entries = descriptor.entries[:]
        if leases := [entry.value for entry in entries if entry.key == _LEASE]:
            holds += [hold for lease in leases for hold in read_lease_id(lease)]
            releases += 1
            descriptor.Clear()
        elif any(entry.key == _SETTLE for entry in entries):
            settled.append(position)
            del descriptor.entries[:]
            descriptor.entries.extend(entry for entry in entries if entry.key != _SETTLE)
    return Marks(holds, releases, settled)


def _pairs(descriptors: list[RateLimitDescriptor]) -> list[tuple[bytes, bytes]]:
    return [(entry.key, entry.value) for each in descriptors for entry in each.entries[:]]


def list_charges(
    domain: LimitList, descriptors: list[RateLimitDescriptor], usual_cost: int, marks: Marks
) -> list[Charge]:
    usual_cost = usual_cost or 1
    is_usual = not marks.settled
    for descriptor in descriptors:
        if descriptor.HasField("hits_addend") or descriptor.is_negative_hits:
            is_usual = False
    if is_usual:
        return taking(domain.matches(_pairs(descriptors)), usual_cost)

    # Each limit is charged as the descriptors that carry its attributes say.
    terms = [
        (
            REFUND if each.is_negative_hits else FORCE if position in marks.settled else TAKE,
            min(each.hits_addend.value, MAX_COST) if each.HasField("hits_addend") else usual_cost,
        )
        for position, each in enumerate(descriptors)
    ]
    is_afterwards = any(action != TAKE for action, _ in terms)
    matches = domain.matches(_pairs(descriptors), may_deny=not is_afterwards)
    carried = [domain.names_in(_pairs([each])) for each in descriptors]
    charges = []
    for match in matches:
        names = domain.names_of[match[0]]
        own = [each for each, has in zip(terms, carried, strict=True) if not names or names & has]
        action, cost = max(own, default=(TAKE, usual_cost))
        if action != TAKE:
            charges += adjusting([match], cost, action)
        elif not is_afterwards:
            charges += taking([match], cost)
    return charges


def tree_charges(
    tree: DescriptorTree, descriptors: list[RateLimitDescriptor], usual_cost: int, marks: Marks
) -> tuple[list[Rule], list[Charge]]:
    """The rule of each descriptor, and a charge for each of those that has a limit."""
    rules: list[Rule] = []
    charges = []
    for descriptor in descriptors:
        if descriptor.HasField("limit"):
            rule, subject = tree.override(descriptor.entries, *_override(descriptor.limit))
        else:
            rule, subject = tree.match(descriptor.entries[:])
        if rule.reserve:
            rule = tree.with_reserve(rule, _pairs(descriptors))
        if limit := rule.limit:
            cost = usual_cost or 1
            if descriptor.HasField("hits_addend"):
                cost = min(descriptor.hits_addend.value, MAX_COST)
            if not descriptor.is_negative_hits and len(rules) not in marks.settled:
                charges.append((limit, subject, limit.fixed_cost or cost, TAKE))
            elif limit.follows_cost:
                charges.append(
                    (limit, subject, cost, REFUND if descriptor.is_negative_hits else FORCE)
                )
            else:
                rule = NO_RULE
        rules.append(rule)
    return without_replaced(rules, charges) if tree.any_replaces else (rules, charges)


def _override(limit: RateLimitDescriptor.RateLimitOverride) -> tuple[int, int]:
    unit_us = UNIT_LENGTHS_US.get(limit.unit)
    if not unit_us:
        raise NoUnit
    return limit.requests_per_unit, min(unit_us * (limit.unit_multiplier.value or 1), _LONGEST_US)
