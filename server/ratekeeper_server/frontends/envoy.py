"""Envoy's ShouldRateLimit."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Final, Protocol

from google.protobuf.message import DecodeError

from ratekeeper.v1.envoy_pb2 import RateLimitRequest
from ratekeeper_server.decision import DENIAL, Decision, decide, too_large
from ratekeeper_server.engine import PATIENCE, Engine, Job
from ratekeeper_server.frontends import envoy_reply, envoy_request
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES, REFUSED, RELEASE, Charge, Outcome
from ratekeeper_server.notices import notice
from ratekeeper_server.rpc.grpc import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.charges import Denied, TooLarge
from ratekeeper_server.rules.matching.descriptor_tree import NO_RULE, DescriptorTree, Rule
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.store.leases import hold_charges, lease_id
from ratekeeper_server.text import quoted, text_of

SERVICE: Final = "envoy.service.ratelimit.v3.RateLimitService"
_AT_MOST: Final = slice(MAX_CHARGES + 1)  # a slice is faster to walk than the field itself
_parse: Final = RateLimitRequest.FromString


class Caller(Protocol):
    timeout: float

    def reply(self, message: bytes) -> bool: ...
    def fail(self, status: Status, message: str) -> None: ...
    def if_unheard(self, undo: Callable[[], object]) -> None: ...


class _Shadowed:
    """A caller for whom every reply is OK, whatever its statuses say."""

    def __init__(self, caller: Caller) -> None:
        self._caller, self.timeout = caller, caller.timeout
        self.fail, self.if_unheard = caller.fail, caller.if_unheard

    def reply(self, message: bytes) -> bool:
        return self._caller.reply(message + envoy_reply.OK)  # of two values, the last one counts


class _Check(Job):
    __slots__ = ("caller", "engine")

    caller: Caller
    engine: Engine

    def send(self, reply: bytes, refused: int, delay_us: int) -> bool:
        answer = self._lend if self.holds and not refused else self.caller.reply
        if delay_us:
            return self.engine.answer_later(self, delay_us, partial(answer, reply))
        return answer(reply)

    def _lend(self, reply: bytes) -> bool:
        lease = lease_id(self.holds or [])
        if not self.caller.reply(reply + envoy_reply.lease(lease)):
            return False
        self.caller.if_unheard(partial(self.engine.release, lease.encode()))
        return True

    def failed(self, reason: str) -> None:
        self.caller.fail(Status.UNAVAILABLE, reason)


class _TreeCheck(_Check):
    """Each descriptor has its own rule, and its own status."""

    __slots__ = ("extend", "is_plain", "rules")

    extend: Callable[[bytes, list[Rule]], bytes] | None
    is_plain: bool
    rules: list[Rule]

    def decided(self, outcomes: list[Outcome]) -> bool:
        refused = outcomes[0][0] & REFUSED if outcomes else 0
        reply = envoy_reply.by_descriptor(refused, self.rules, self.charges, outcomes)
        if self.extend:
            reply = self.extend(reply, self.rules)
        if self.is_plain:
            return self.send(reply, refused, 0) if self.holds else self.caller.reply(reply)
        decision = decide(self.charges, outcomes)
        if refused:
            reply += envoy_reply.response(decision.response, decision.response.headers)
        return self.send(reply, refused, decision.delay_us)

    def degraded(self, decision: Decision) -> None:
        self.caller.reply(envoy_reply.degraded(decision, len(self.rules)))


class _ListCheck(_Check):
    """The descriptors are one request, and every status reports its tightest limit."""

    __slots__ = ("statuses",)

    statuses: int

    def decided(self, outcomes: list[Outcome]) -> bool:
        decision = decide(self.charges, outcomes)
        reply = envoy_reply.as_a_whole(decision, self.statuses)
        return self.send(reply, not decision.allowed, decision.delay_us)

    def degraded(self, decision: Decision) -> None:
        self.caller.reply(envoy_reply.degraded(decision, self.statuses))


class EnvoyService:
    def __init__(
        self,
        rules: LiveRules,
        engine: Engine,
        extras: Extras | None,
        max_delay: float,
        shadow: bool,
    ) -> None:
        self._rules = rules
        self._engine = engine
        self._extras = extras
        self._max_delay = max_delay
        self._shadow = shadow
        method = Method(self.should_rate_limit, on_too_large=self.too_large)
        self.methods = {f"/{SERVICE}/ShouldRateLimit": method}

    def too_large(self, caller: Caller, what: object = f"{MAX_MESSAGE} bytes") -> None:
        # Not an error: the gateway would let the request through.
        caller = _Shadowed(caller) if self._shadow else caller
        caller.reply(envoy_reply.as_a_whole(too_large(what), 0))

    def should_rate_limit(self, caller: Caller, message: bytes) -> None:
        if self._shadow:
            caller = _Shadowed(caller)
        try:
            request = _parse(message)
        except DecodeError:
            return caller.fail(Status.INVALID_ARGUMENT, "not a RateLimitRequest")
        name, descriptors = request.domain, request.descriptors[_AT_MOST]
        if not name or not descriptors:
            what = "descriptor list" if name else "domain"
            return caller.fail(Status.INVALID_ARGUMENT, f"the {what} must not be empty")
        if len(descriptors) > MAX_CHARGES:
            return self.too_large(caller, f"{MAX_CHARGES} descriptors")
        if len(message) > MAX_ENTRIES and sum(len(d.entries) for d in descriptors) > MAX_ENTRIES:
            return self.too_large(caller, f"{MAX_ENTRIES} entries")

        marks = envoy_request.NO_MARKS
        if message.find(envoy_request.MARK) >= 0:
            marks = envoy_request.take_marks(descriptors)
            if len(marks.holds) > MAX_CHARGES:
                return self.too_large(caller, f"{MAX_CHARGES} slots to release")
            if marks.holds and marks.releases < len(descriptors):
                # Apart, so that it is finished whatever becomes of the rest.
                self._engine.submit(Job(), hold_charges(marks.holds, RELEASE))

        check: _TreeCheck | _ListCheck
        charges: list[Charge]
        domain = (
            None if marks.releases == len(descriptors) else self._rules.current.domains.get(name)
        )
        try:
            if type(domain) is LimitList:
                check = _ListCheck()
                check.statuses = len(descriptors)
                charges = envoy_request.list_charges(
                    domain, descriptors, request.hits_addend, marks
                )
            else:
                check = _TreeCheck()
                check.extend = partial(self._extras.add, request) if self._extras else None
                if type(domain) is DescriptorTree:
                    check.is_plain = domain.is_plain
                    check.rules, charges = envoy_request.tree_charges(
                        domain, descriptors, request.hits_addend, marks
                    )
                else:
                    check.is_plain, check.rules = True, [NO_RULE] * len(descriptors)
                    only_releases = marks.releases == len(descriptors)
                    charges = hold_charges(marks.holds, RELEASE) if only_releases else []
                    if not only_releases:
                        wrong = quoted(text_of(name[:100]))
                        notice(f"Envoy asks for the domain {wrong}; no rules have it, so all pass")
        except Denied:
            caller.reply(envoy_reply.as_a_whole(DENIAL, len(descriptors)))
            return
        except TooLarge as what:
            return self.too_large(caller, what)
        except envoy_request.NoUnit:
            return caller.fail(Status.INVALID_ARGUMENT, "a limit override needs a unit")

        timeout = caller.timeout
        check.caller, check.engine = caller, self._engine
        check.max_delay_us = (self._max_delay if timeout == inf else timeout * PATIENCE) * 1e6
        self._engine.submit(check, charges, timeout)
