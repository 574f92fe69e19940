"""Turns a RateLimitRequest's descriptors into charges, for each rule form."""

from typing import Final, NamedTuple

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor
from ratekeeper_server.frontends.envoy_reply import UNIT_LENGTHS_US
from ratekeeper_server.model import FORCE, MAX_COST, REFUND, TAKE, UNITS_US, Charge
from ratekeeper_server.rules.charges import adjusting, follows_cost, taking
from ratekeeper_server.rules.descriptor_tree import NO_RULE, DescriptorTree, Rule, without_replaced
from ratekeeper_server.rules.limit_list import LimitList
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
    matches = domain.matches(_pairs(descriptors))
    stated = [each for each in descriptors if each.HasField("hits_addend")]
    cost = (
        min(max(each.hits_addend.value for each in stated), MAX_COST) if stated else usual_cost or 1
    )
    for each in descriptors:
        if each.is_negative_hits:
            return adjusting(matches, cost, REFUND)
    if marks.settled:
        return adjusting(matches, cost, FORCE)
    return taking(matches, cost, is_look=not cost and len(stated) == len(descriptors))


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
                charges.append((limit, subject, cost and (limit.fixed_cost or cost), TAKE))
            elif follows_cost(limit):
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
