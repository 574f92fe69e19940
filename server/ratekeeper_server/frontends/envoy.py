"""Envoy's ShouldRateLimit."""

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
    Outcome,
)
from ratekeeper_server.rpc.server import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.descriptor_tree import NO_RULE, Descriptor, Rule
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.leases import hold_charges, lease_id, read_lease_id

SERVICE: Final = "envoy.service.ratelimit.v3.RateLimitService"
MAX_ENTRIES: Final = 4096  # in all the descriptors of a request

_LEASE: Final = b"ratekeeper.lease"
_SETTLE: Final = b"ratekeeper.settle"
_MARKS: Final = frozenset((_LEASE, _SETTLE))
_LONGEST_US: Final = 100 * UNITS_US["year"]


class Caller(Protocol):
    timeout: float

    def reply(self, message: bytes) -> bool: ...
    def fail(self, status: Status, message: str) -> None: ...


class _Check(Job):
    __slots__ = ("caller", "extras", "request", "rules")

    caller: Caller
    extras: Extras | None
    request: RateLimitRequest
    rules: list[Rule]

    def decided(self, outcomes: list[Outcome]) -> bool:
        refused = bool(outcomes and outcomes[0][0] & REFUSED)
        reply = envoy_reply.verdict(refused, self.rules, outcomes)
        if self.holds and not refused:
            reply += envoy_reply.lease(lease_id(self.holds))
        if self.extras:
            reply = self.extras.add(reply, self.request, self.rules)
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
        domain, sent = request.domain, request.descriptors
        if not domain or not sent:
            what = "descriptor list" if domain else "domain"
            return caller.fail(Status.INVALID_ARGUMENT, f"the {what} must not be empty")
        if len(sent) > MAX_CHARGES:
            return self.too_large(caller, f"{MAX_CHARGES} descriptors")

        descriptors: list[Descriptor] = []
        holds: list[bytes] = []
        usual_cost = request.hits_addend or 1
        room = MAX_ENTRIES
        for descriptor in sent[:]:  # a slice is faster to go through
            fields = descriptor.ListFields()
            listed = descriptor.entries
            room -= len(listed)
            if room < 0:
                return self.too_large(caller, f"{MAX_ENTRIES} entries")
            entries = []
            cost, action, override = usual_cost, TAKE, None
            for entry in listed[:]:
                key = entry.key
                if key not in _MARKS:
                    entries.append((key, entry.value))
                elif key == _LEASE:
                    action = RELEASE
                    holds += read_lease_id(entry.value)
                elif action != RELEASE:
                    action = FORCE
            if action == RELEASE:
                entries = []
            elif len(fields) > 1 or not listed:
                if descriptor.HasField("hits_addend"):
                    cost = min(descriptor.hits_addend.value, MAX_COST)
                if descriptor.is_negative_hits:
                    action = REFUND
                if descriptor.HasField("limit") and not (override := _override(descriptor.limit)):
                    return caller.fail(Status.INVALID_ARGUMENT, "a limit override needs a unit")
            descriptors.append((entries, cost, action, override))

        check = _Check()
        check.caller, check.request, check.extras = caller, request, self._extras
        if tree := self._rules.current.domains.get(domain):
            check.rules, charges = tree.match(descriptors)
        else:
            check.rules, charges = [NO_RULE] * len(descriptors), []
        if holds:
            if len(holds) > MAX_CHARGES:
                return self.too_large(caller, f"{MAX_CHARGES} slots to release")
            if charges:  # apart, so that the release is finished whatever becomes of the rest
                self._engine.submit(Job(), hold_charges(holds, RELEASE))
            else:
                charges = hold_charges(holds, RELEASE)
        if charges:
            self._engine.submit(check, charges, caller.timeout)
        else:
            self.unmatched += 1
            check.holds = None
            check.decided([])


def _override(limit: RateLimitDescriptor.RateLimitOverride) -> tuple[int, int] | None:
    unit_us = envoy_reply.UNIT_LENGTHS_US.get(limit.unit)
    if not unit_us:
        return None
    return limit.requests_per_unit, min(unit_us * (limit.unit_multiplier.value or 1), _LONGEST_US)
