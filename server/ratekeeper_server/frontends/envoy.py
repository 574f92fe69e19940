"""Envoy's ShouldRateLimit."""

from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from google.protobuf.message import DecodeError

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor, RateLimitRequest
from ratekeeper_server.engine import Engine, Job
from ratekeeper_server.frontends import envoy_reply
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.model import (
    FORCE,
    MAX_CHARGES,
    MAX_COST,
    REFUND,
    REFUSED,
    RELEASE,
    TAKE,
    UNITS_US,
    Algorithm,
    Charge,
    Outcome,
)
from ratekeeper_server.rpc.server import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.descriptor_tree import NO_RULE, DescriptorTree, Rule, without_replaced
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.leases import hold_charges, lease_id, read_lease_id

SERVICE: Final = "envoy.service.ratelimit.v3.RateLimitService"
MAX_ENTRIES: Final = 4096  # in all the descriptors of a request

_MARK: Final = b"ratekeeper."
_LEASE: Final = _MARK + b"lease"
_SETTLE: Final = _MARK + b"settle"
_NO_MARKS: Final[tuple[list[bytes], list[int]]] = [], []
_LONGEST_US: Final = 100 * UNITS_US["year"]


class _NoUnit(Exception):
    pass


class Caller(Protocol):
    timeout: float

    def reply(self, message: bytes) -> bool: ...
    def fail(self, status: Status, message: str) -> None: ...


class _Check(Job):
    __slots__ = ("caller", "extend", "rules")

    caller: Caller
    extend: Callable[[bytes, list[Rule]], bytes] | None
    rules: list[Rule]

    def decided(self, outcomes: list[Outcome]) -> bool:
        refused = bool(outcomes and outcomes[0][0] & REFUSED)
        reply = envoy_reply.verdict(refused, self.rules, outcomes)
        if self.holds and not refused:
            reply += envoy_reply.lease(lease_id(self.holds))
        if self.extend:
            reply = self.extend(reply, self.rules)
        return self.caller.reply(reply)

    def failed(self, reason: str) -> None:
        self.caller.fail(Status.UNAVAILABLE, reason)


class EnvoyService:
    def __init__(self, rules: LiveRules, engine: Engine, extras: Extras | None) -> None:
        self.unmatched = 0
        self._rules = rules
        self._engine = engine
        self._extras = extras
        method = Method(self.should_rate_limit, on_too_large=self.too_large)
        self.methods = {f"/{SERVICE}/ShouldRateLimit": method}

    def too_large(self, caller: Caller, what: str = f"{MAX_MESSAGE} bytes") -> None:
        # Not an error: the gateway would let the request through.
        caller.reply(envoy_reply.refusal(f"The rate-limit check has more than {what}.\n"))

    def should_rate_limit(self, caller: Caller, message: bytes) -> None:
        try:
            request = RateLimitRequest.FromString(message)
        except DecodeError:
            return caller.fail(Status.INVALID_ARGUMENT, "not a RateLimitRequest")
        domain, descriptors = request.domain, request.descriptors[:]  # a list is faster to read
        if not domain or not descriptors:
            what = "descriptor list" if domain else "domain"
            return caller.fail(Status.INVALID_ARGUMENT, f"the {what} must not be empty")
        if len(descriptors) > MAX_CHARGES:
            return self.too_large(caller, f"{MAX_CHARGES} descriptors")
        if len(message) > MAX_ENTRIES and sum(len(d.entries) for d in descriptors) > MAX_ENTRIES:
            return self.too_large(caller, f"{MAX_ENTRIES} entries")
        holds, settled = _take_marks(descriptors) if message.find(_MARK) >= 0 else _NO_MARKS
        if len(holds) > MAX_CHARGES:
            return self.too_large(caller, f"{MAX_CHARGES} slots to release")

        check = _Check()
        check.caller = caller
        check.extend = partial(self._extras.add, request) if self._extras else None
        if tree := self._rules.current.domains.get(domain):
            try:
                check.rules, charges = _match(tree, descriptors, request.hits_addend or 1, settled)
            except _NoUnit:
                return caller.fail(Status.INVALID_ARGUMENT, "a limit override needs a unit")
        else:
            check.rules, charges = [NO_RULE] * len(descriptors), []
        if holds and charges:  # apart, so that the release is finished whatever becomes of the rest
            self._engine.submit(Job(), hold_charges(holds, RELEASE))
        if charges or holds:
            self._engine.submit(check, charges or hold_charges(holds, RELEASE), caller.timeout)
        else:
            self.unmatched += 1
            check.holds = None
            check.decided([])


def _take_marks(descriptors: list[RateLimitDescriptor]) -> tuple[list[bytes], list[int]]:
    """Remove the entries that mark Envoy's end-of-stream calls.

    Returns the holds to release, and the positions of the descriptors to settle.
    """
    holds, settled = [], []
    for position, descriptor in enumerate(descriptors):
        entries = descriptor.entries[:]
        if leases := [entry.value for entry in entries if entry.key == _LEASE]:
            holds += [hold for lease in leases for hold in read_lease_id(lease)]
            descriptor.Clear()
        elif any(entry.key == _SETTLE for entry in entries):
            settled.append(position)
            del descriptor.entries[:]
            descriptor.entries.extend(entry for entry in entries if entry.key != _SETTLE)
    return holds, settled


def _match(
    tree: DescriptorTree,
    descriptors: list[RateLimitDescriptor],
    usual_cost: int,
    settled: list[int],
) -> tuple[list[Rule], list[Charge]]:
    """The rule of each descriptor, and a charge for each of those that has a limit."""
    rules: list[Rule] = []
    charges = []
    for descriptor in descriptors:
        if descriptor.HasField("limit"):
            rule, subject = tree.override(descriptor.entries, *_override(descriptor.limit))
        else:
            rule, subject = tree.match(descriptor.entries[:])
        if limit := rule.limit:
            cost = usual_cost
            if descriptor.HasField("hits_addend"):
                cost = min(descriptor.hits_addend.value, MAX_COST)
            action = (
                REFUND if descriptor.is_negative_hits else FORCE if len(rules) in settled else TAKE
            )
            if action == TAKE or limit.algorithm is not Algorithm.semaphore:
                charges.append((limit, subject, cost, action))
            else:  # a slot goes back only by its lease
                rule = NO_RULE
        rules.append(rule)
    return without_replaced(rules, charges) if tree.any_replaces else (rules, charges)


def _override(limit: RateLimitDescriptor.RateLimitOverride) -> tuple[int, int]:
    unit_us = envoy_reply.UNIT_LENGTHS_US.get(limit.unit)
    if not unit_us:
        raise _NoUnit
    return limit.requests_per_unit, min(unit_us * (limit.unit_multiplier.value or 1), _LONGEST_US)
