"""Our own gRPC API, ratekeeper.v1.Limiter."""

from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Any, Final, TypeVar

from google.protobuf.message import DecodeError, Message

from ratekeeper._wire import field
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.decision import DENIAL, Decision, decide, too_large
from ratekeeper_server.engine import Engine, Job
from ratekeeper_server.frontends import api_reply, receipts
from ratekeeper_server.model import (
    FORCE,
    MAX_COST,
    MAX_ENTRIES,
    OVER,
    REFUND,
    RELEASE,
    RENEW,
    SECOND_US,
    Limit,
    Outcome,
)
from ratekeeper_server.rpc.grpc import MAX_MESSAGE, Call, Method, Status
from ratekeeper_server.rules.inline import inline_limit, inline_subject
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.charges import (
    Denied,
    Match,
    TooLarge,
    adjusting,
    taking,
    without_slots,
)
from ratekeeper_server.store.leases import hold_charges, read_lease_id
from ratekeeper_server.text import printable, quoted

SERVICE: Final = "ratekeeper.v1.Limiter"
MAX_CHECKS: Final = 1000

M = TypeVar("M", bound=Message)


class _Mistake(Exception):
    def __init__(self, status: Status, message: str) -> None:
        self.status, self.message = status, printable(message)


def _method(kind: type[M], handle: Callable[[Call, M], object], **options: Any) -> Method:
    def on_message(call: Call, message: bytes) -> None:
        try:
            handle(call, kind.FromString(message))
        except DecodeError as error:
            call.fail(Status.INVALID_ARGUMENT, f"not a {kind.__name__}: {error}")
        except _Mistake as mistake:
            call.fail(mistake.status, mistake.message)

    return Method(on_message, **options)


class _Many:
    """The answers to a CheckMany, as they come."""

    def __init__(self, call: Call, engine: Engine, count: int) -> None:
        self._call, self._engine, self._missing = call, engine, count
        self._answers = [b""] * count
        self._holders: list[Job] = []

    def answer(self, position: int, decision: bytes, holder: Job | None = None) -> bool:
        self._answers[position] = field(1, decision)
        self._missing -= 1
        if holder:
            self._holders.append(holder)
        if not self._missing and not self._call.reply(b"".join(self._answers)):
            for job in self._holders:
                self._engine.give_back(job)
        return True

    def fail(self, position: int, status: Status, message: str) -> None:
        error = pb.Decision(error=pb.Error(code=status, message=message))
        self.answer(position, error.SerializeToString())


class _One:
    def __init__(self, call: Call) -> None:
        self._call = call

    def answer(self, position: int, decision: bytes, holder: Job | None = None) -> bool:
        return self._call.reply(decision)

    def fail(self, position: int, status: Status, message: str) -> None:
        self._call.fail(status, message)


class _Check(Job):
    __slots__ = ("answers", "position", "stub")

    lease_us = 60 * SECOND_US

    answers: _One | _Many
    position: int
    stub: bytes  # of its receipt, if it gets one

    def decided(self, outcomes: list[Outcome]) -> bool:
        charges = self.charges[:-1] if self.stub else self.charges
        decision = decide(charges, outcomes)
        holds = self.holds if decision.allowed else None
        receipt = (
            receipts.receipt(self.stub, charges, outcomes)
            if self.stub and decision.allowed
            else b""
        )
        reply = api_reply.encode(decision, charges, outcomes, holds, receipt)
        return self.answers.answer(self.position, reply, self if holds else None)

    def degraded(self, decision: Decision) -> None:
        self.answers.answer(self.position, api_reply.encode(decision))

    def failed(self, reason: str) -> None:
        self.answers.fail(self.position, Status.UNAVAILABLE, reason)


class _Errand(Job):
    """A renewal, a release or a settlement. Its reply says whether its object was still there."""

    __slots__ = ("call", "reply")

    def __init__(self, call: Call, reply: Callable[[bool], Message]) -> None:
        self.call, self.reply = call, reply

    def decided(self, outcomes: list[Outcome]) -> bool:
        results = zip(self.charges, outcomes, strict=True)
        found = not any(outcome[0] & OVER and not charge[0].shadow for charge, outcome in results)
        return self.call.reply(self.reply(found).SerializeToString())

    def failed(self, reason: str) -> None:
        self.call.fail(Status.UNAVAILABLE, reason)


class ApiService:
    def __init__(self, rules: LiveRules, engine: Engine) -> None:
        self._rules = rules
        self._engine = engine
        refusal = api_reply.encode(too_large(f"{MAX_MESSAGE} bytes"))
        methods = {
            "Check": _method(pb.CheckRequest, self._check, on_too_large=lambda c: c.reply(refusal)),
            "CheckMany": _method(pb.CheckManyRequest, self._check_many),
            "Renew": _method(pb.LeaseRequest, lambda call, asked: self._lease(call, asked, RENEW)),
            "Release": _method(
                pb.LeaseRequest, lambda call, asked: self._lease(call, asked, RELEASE)
            ),
            "Settle": _method(pb.SettleRequest, self._settle),
        }
        self.methods = {f"/{SERVICE}/{name}": method for name, method in methods.items()}

    def _check(self, call: Call, request: pb.CheckRequest) -> None:
        self._start(request, _One(call), 0, call.timeout)

    def _check_many(self, call: Call, request: pb.CheckManyRequest) -> None:
        checks = request.checks
        if not 0 < len(checks) <= MAX_CHECKS:
            raise _Mistake(Status.INVALID_ARGUMENT, f"send from 1 to {MAX_CHECKS} checks")
        answers = _Many(call, self._engine, len(checks))
        for position, check in enumerate(checks[:]):
            try:
                self._start(check, answers, position, call.timeout)
            except _Mistake as mistake:
                answers.fail(position, mistake.status, mistake.message)

    def _start(
        self, request: pb.CheckRequest, answers: _One | _Many, position: int, timeout: float
    ) -> None:
        decision = Decision()
        try:
            matches = self._matches(request)
        except Denied:
            matches, decision = [], DENIAL
        except TooLarge as what:
            matches, decision = [], too_large(what)
        if not matches:
            self._engine.tally.unmatched += decision.allowed
            answers.answer(position, api_reply.encode(decision))
            return

        cost = _cost(request)
        charges = taking(matches, cost, is_look=not cost and not request.estimate)
        if not request.hold:
            charges = without_slots(charges, "a check without `hold`")
        check = _Check()
        check.answers, check.position, check.stub = answers, position, b""
        check.max_delay_us = (
            request.max_delay_ms * 1000 if request.HasField("max_delay_ms") else inf
        )
        if request.estimate and any(limit.follows_cost for limit, _ in matches):
            check.stub = receipts.new_stub(request)
            charges.append(receipts.issuing(check.stub))
        self._engine.submit(check, charges, timeout)

    def _matches(self, request: pb.CheckRequest, may_deny: bool = True) -> list[Match]:
        attributes = request.attributes
        if len(attributes) > MAX_ENTRIES:
            raise TooLarge(f"{MAX_ENTRIES} attributes")
        pairs = [
            (each.name.encode(), each.value.encode() or each.raw_value) for each in attributes[:]
        ]
        if request.HasField("limit"):
            settings = request.limit.SerializeToString()
            if len(settings) + len(request.domain) > 1000:
                raise _Mistake(Status.INVALID_ARGUMENT, "the inline limit is over 1,000 bytes")
            return [(_inline_limit(request.domain, settings), inline_subject(pairs))]
        domain = self._rules.current.domains.get(request.domain.encode())
        if domain is None:
            raise _Mistake(Status.NOT_FOUND, f"no rules have the domain {quoted(request.domain)}")
        return domain.matches(pairs, may_deny)

    def _lease(self, call: Call, request: pb.LeaseRequest, action: int) -> None:
        holds = read_lease_id(request.lease.encode())
        if not holds:
            raise _Mistake(Status.INVALID_ARGUMENT, "this is not a lease")
        errand = _Errand(call, lambda found: pb.LeaseResponse(held=found))
        self._engine.submit(errand, hold_charges(holds, action), call.timeout)

    def _settle(self, call: Call, request: pb.SettleRequest) -> None:
        try:
            stub, checked, was_charged = receipts.read(request.receipt)
        except ValueError:
            raise _Mistake(Status.INVALID_ARGUMENT, "this is not a receipt") from None
        try:
            matches = self._matches(checked, may_deny=False)
        except TooLarge:  # by rules that came after the check
            matches = []
        change = min(request.cost, MAX_COST) - _cost(checked)
        charges = adjusting(matches, abs(change), FORCE if change > 0 else REFUND)
        # An override or a reset may have moved the count since.
        as_counted = self._engine.adjust(charges) if self._engine.adjust else charges
        charges = [
            each for each, now in zip(charges, as_counted, strict=True) if was_charged(now[:2])
        ]
        errand = _Errand(call, lambda found: pb.SettleResponse(settled=found))
        self._engine.submit(errand, [receipts.redeeming(stub), *charges], call.timeout)


def _cost(request: pb.CheckRequest) -> int:
    return min(request.cost, MAX_COST) if request.HasField("cost") else 1


@lru_cache(maxsize=4096)
def _inline_limit(domain: str, encoded: bytes) -> Limit:
    fields = pb.InlineLimit.FromString(encoded).ListFields()
    try:
        return inline_limit(domain, {each.name: str(value) for each, value in fields})
    except ValueError as error:
        raise _Mistake(Status.INVALID_ARGUMENT, f"bad inline limit: {error}") from None
