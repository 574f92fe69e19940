"""Our own gRPC API, ratekeeper.v1.Limiter."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, Final, Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from ratekeeper.shared.wire import field
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.frontends import api_reply
from ratekeeper_server.limiter import (
    Abilities,
    Limiter,
    Options,
    Replier,
    Request,
    UnknownDomain,
    Verdict,
    receipts,
)
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.model import MAX_COST, MAX_ENTRIES, SECOND_US, Costs, Limit
from ratekeeper_server.rpc.grpc import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.inline import inline_limit
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.text import printable

SERVICE: Final = "ratekeeper.v1.Limiter"
MAX_CHECKS: Final = 1000

_HOLDER: Final = Abilities(can_wait=True, lease_us=60 * SECOND_US)
_CHECKER: Final = replace(_HOLDER, name="a check without `hold`", can_release=False)
_AT_MOST: Final = slice(MAX_ENTRIES + 1)

M = TypeVar("M", bound=Message)


class Call(Protocol):
    """One call of the API, by gRPC or by Connect."""

    timeout: float

    def reply(self, message: bytes) -> bool: ...
    def fail(self, status: Status, message: str) -> None: ...
    def if_unheard(self, undo: Callable[[], object]) -> None: ...


class _Mistake(Exception):
    """The caller has sent something that cannot be right."""


def _status_of(mistake: Exception) -> tuple[Status, str]:
    is_unknown = isinstance(mistake, UnknownDomain)
    return Status.NOT_FOUND if is_unknown else Status.INVALID_ARGUMENT, printable(str(mistake))


def _method(kind: type[M], handle: Callable[[Call, M], object], **options: Any) -> Method:
    def on_message(call: Call, message: bytes) -> None:
        try:
            handle(call, kind.FromString(message))
        except DecodeError as error:
            call.fail(Status.INVALID_ARGUMENT, f"not a {kind.__name__}: {error}")
        except (_Mistake, UnknownDomain) as mistake:
            call.fail(*_status_of(mistake))

    return Method(on_message, **options)


class _Replier:
    """Answers a call that has one verdict."""

    __slots__ = ("_call", "_encode")

    def __init__(self, call: Call, encode: Callable[[Verdict], bytes] = api_reply.encode) -> None:
        self._call, self._encode = call, encode

    def reply(self, verdict: Verdict) -> bool:
        return self._call.reply(self._encode(verdict))

    def fail(self, reason: str) -> None:
        self._call.fail(Status.UNAVAILABLE, reason)

    def if_unheard(self, undo: Callable[[], object]) -> None:
        self._call.if_unheard(undo)


class _Answers:
    """Gathers the answers to a CheckMany, and sends them when the last has come."""

    def __init__(self, call: Call, count: int) -> None:
        self._call, self._missing = call, count
        self._answers = [b""] * count
        self.undos: list[Callable[[], object]] = []

    def add(self, position: int, decision: bytes) -> bool:
        """Return false if this was the last answer, and the caller has left."""
        self._answers[position] = field(1, decision)
        self._missing -= 1
        if self._missing:
            return True
        undos = self.undos  # The last answer's undo is added later.
        if self._call.reply(b"".join(self._answers)):
            self._call.if_unheard(lambda: [undo() for undo in undos])
            return True
        for undo in undos:
            undo()
        return False


class _ManyReplier:
    """Answers one check of a CheckMany."""

    __slots__ = ("_answers", "_position")

    def __init__(self, answers: _Answers, position: int) -> None:
        self._answers, self._position = answers, position

    def reply(self, verdict: Verdict) -> bool:
        return self._answers.add(self._position, api_reply.encode(verdict))

    def fail(self, reason: str) -> None:
        self.send_error(Status.UNAVAILABLE, reason)

    def send_error(self, status: Status, message: str) -> None:
        error = pb.Decision(error=pb.Error(code=status, message=message))
        self._answers.add(self._position, error.SerializeToString())

    def if_unheard(self, undo: Callable[[], object]) -> None:
        self._answers.undos.append(undo)


class ApiService:
    """Serves ratekeeper.v1.Limiter."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        methods = {
            "Check": _method(pb.CheckRequest, self._check, on_too_large=self._too_large),
            "CheckMany": _method(pb.CheckManyRequest, self._check_many),
            "Renew": _method(pb.LeaseRequest, self._renew),
            "Release": _method(pb.LeaseRequest, self._release),
            "Settle": _method(pb.SettleRequest, self._settle),
            "Report": _method(pb.ReportRequest, self._report),
            "Usage": _method(pb.UsageRequest, self._usage),
        }
        self.methods = {f"/{SERVICE}/{name}": method for name, method in methods.items()}

    def _too_large(self, call: Call) -> None:
        self._limiter.refuse_too_large(_Replier(call), f"{MAX_MESSAGE} bytes")

    def _check(self, call: Call, check: pb.CheckRequest) -> None:
        self._limiter.check(_request(check, _Replier(call), call.timeout))

    def _check_many(self, call: Call, request: pb.CheckManyRequest) -> None:
        checks = request.checks
        if not 0 < len(checks) <= MAX_CHECKS:
            raise _Mistake(f"send from 1 to {MAX_CHECKS} checks")
        answers = _Answers(call, len(checks))
        for position, check in enumerate(checks[:]):
            replier = _ManyReplier(answers, position)
            try:
                self._limiter.check(_request(check, replier, call.timeout))
            except (_Mistake, UnknownDomain) as mistake:
                replier.send_error(*_status_of(mistake))

    def _renew(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.renew(request.lease.encode(), replier, call.timeout):
            raise _Mistake("this is not a lease")

    def _release(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.release([request.lease.encode()], replier, call.timeout):
            raise _Mistake("this is not a lease")

    def _settle(self, call: Call, settlement: pb.SettleRequest) -> None:
        try:
            receipt = receipts.read(settlement.receipt)
            check = pb.CheckRequest.FromString(receipt.restated)
        except (ValueError, DecodeError):
            raise _Mistake("this is not a receipt") from None
        request = _request(check, _Replier(call, api_reply.encode_settled), call.timeout)
        is_stated = settlement.HasField("cost") or not settlement.costs
        cost = min(settlement.cost, MAX_COST) if is_stated else None
        self._limiter.settle(request, receipt, cost, _costs(settlement.costs))

    def _report(self, call: Call, report: pb.ReportRequest) -> None:
        if report.status and not 100 <= report.status <= 999:
            raise _Mistake(f"{report.status} is not an HTTP status")
        replier, costs = _Replier(call, api_reply.encode_reported), _costs(report.costs)
        ticket, follow_ups = report.ticket.encode(), self._limiter.follow_ups
        if not follow_ups.report(ticket, report.status, costs, replier, call.timeout):
            raise _Mistake("this is not a ticket")

    def _usage(self, call: Call, asked: pb.UsageRequest) -> None:
        limit = asked.limit if asked.HasField("limit") else None
        check = pb.CheckRequest(domain=asked.domain, attributes=asked.attributes, limit=limit)
        try:
            self._limiter.usage(
                _request(check, _Replier(call, api_reply.encode_usage), call.timeout)
            )
        except TooLarge as what:
            raise _Mistake(f"the request has more than {what}") from None


def _costs(stated: Mapping[str, float]) -> Costs:
    try:
        return exact_costs(stated.items())
    except ValueError as error:
        raise _Mistake(error) from None


def _request(check: pb.CheckRequest, replier: Replier, timeout: float) -> Request:
    pairs = [
        (each.name.encode(), each.value.encode() or each.raw_value)
        for each in check.attributes[_AT_MOST]
    ]
    abilities = _HOLDER if check.hold else _CHECKER
    request = Request(abilities, replier, check.domain.encode(), pairs, None, 1, timeout)
    if check.HasField("cost"):
        request.cost = min(check.cost, MAX_COST)
    if (
        check.estimate
        or check.costs
        or not request.cost
        or check.HasField("limit")
        or check.HasField("max_delay_ms")
    ):
        request.options = _options(check, request.cost)
    return request


def _options(check: pb.CheckRequest, cost: int) -> Options:
    options = Options(
        is_look=not (cost or check.estimate or check.costs), costs=_costs(check.costs)
    )
    if check.estimate:
        options.restated = check.SerializeToString()
    if check.HasField("max_delay_ms"):
        options.max_delay_us = check.max_delay_ms * 1000
    if check.HasField("limit"):
        settings = check.limit.SerializeToString()
        if len(settings) + len(check.domain) > 1000:
            raise _Mistake("the inline limit is over 1,000 bytes")
        options.inline_limit = _inline_limit(check.domain, settings)
    return options


@lru_cache(maxsize=4096)
def _inline_limit(domain: str, encoded: bytes) -> Limit:
    fields = pb.InlineLimit.FromString(encoded).ListFields()
    try:
        return inline_limit(domain, {each.name: str(value) for each, value in fields})
    except ValueError as error:
        raise _Mistake(f"bad inline limit: {error}") from None
