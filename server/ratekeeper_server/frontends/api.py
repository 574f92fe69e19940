"""Our own gRPC API, ratekeeper.v1.Limiter."""

from collections.abc import Callable
from typing import Any, Final

from google.protobuf.message import DecodeError, Message

from ratekeeper.shared.bounds import MAX_PAUSE_DAYS
from ratekeeper.shared.wire import field
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.frontends import api_reply
from ratekeeper_server.frontends.api_request import Mistake, read_caller, read_check, read_costs
from ratekeeper_server.frontends.call import Call
from ratekeeper_server.limiter import (
    Limiter,
    Origin,
    Replier,
    StatedOrigin,
    UnknownDomain,
    Verdict,
    receipts,
)
from ratekeeper_server.model import DAY_US, MAX_COST
from ratekeeper_server.rpc.grpc import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.text import printable

SERVICE: Final = "ratekeeper.v1.Limiter"
MAX_CHECKS: Final = 1000


def _status_of(mistake: Exception) -> tuple[Status, str]:
    is_unknown = isinstance(mistake, UnknownDomain)
    return Status.NOT_FOUND if is_unknown else Status.INVALID_ARGUMENT, printable(str(mistake))


def _method[M: Message](
    kind: type[M], handle: Callable[[Call, M], object], **options: Any
) -> Method:
    def on_message(call: Call, message: bytes) -> None:
        try:
            handle(call, kind.FromString(message))
        except DecodeError as error:
            call.fail(Status.INVALID_ARGUMENT, f"not a {kind.__name__}: {error}")
        except (Mistake, UnknownDomain) as mistake:
            call.fail(*_status_of(mistake))
        except TooLarge as what:
            call.fail(Status.INVALID_ARGUMENT, f"the request has more than {what}")

    return Method([on_message], **options)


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
            "Pause": _method(pb.PauseRequest, self._pause),
        }
        self.methods = {f"/{SERVICE}/{name}": method for name, method in methods.items()}

    def _too_large(self, call: Call) -> None:
        self._limiter.refuse_too_large(_Replier(call), f"{MAX_MESSAGE} bytes")

    def _check(self, call: Call, check: pb.CheckRequest) -> None:
        if incomplete := self._incomplete(check):
            call.reply(incomplete)
        else:
            self._decide(call, check, _Replier(call))

    def _decide(self, call: Call, check: pb.CheckRequest, replier: Replier) -> None:
        origin: Origin = call
        if stated := check.traceparent:
            origin = StatedOrigin(stated.encode())
            check.ClearField("traceparent")  # A receipt restates the check, and should stay short.
        request = read_check(check, replier, call.timeout)
        request.origin = origin
        self._limiter.check(request)

    def _incomplete(self, check: pb.CheckRequest) -> bytes:
        """Return the answer to a check that may lack attributes which the rules read."""
        if not check.covers or not (reads := self._limiter.reads(check.domain.encode())):
            return b""
        return b"" if reads.version in check.covers else api_reply.encode_incomplete(reads)

    def _check_many(self, call: Call, request: pb.CheckManyRequest) -> None:
        checks = request.checks
        if not 0 < len(checks) <= MAX_CHECKS:
            raise Mistake(f"send from 1 to {MAX_CHECKS} checks")
        answers = _Answers(call, len(checks))
        for position, check in enumerate(checks[:]):
            if incomplete := self._incomplete(check):
                answers.add(position, incomplete)
                continue
            replier = _ManyReplier(answers, position)
            try:
                self._decide(call, check, replier)
            except (Mistake, UnknownDomain) as mistake:
                replier.send_error(*_status_of(mistake))

    def _renew(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.renew(request.lease.encode(), replier, call.timeout):
            raise Mistake("this is not a lease")

    def _release(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.release([request.lease.encode()], replier, call.timeout):
            raise Mistake("this is not a lease")

    def _settle(self, call: Call, settlement: pb.SettleRequest) -> None:
        try:
            receipt = receipts.read(settlement.receipt)
            check = pb.CheckRequest.FromString(receipt.restated)
        except ValueError, DecodeError:
            raise Mistake("this is not a receipt") from None
        request = read_check(check, _Replier(call, api_reply.encode_settled), call.timeout)
        is_stated = settlement.HasField("cost") or not settlement.costs
        cost = min(settlement.cost, MAX_COST) if is_stated else None
        self._limiter.settle(request, receipt, cost, read_costs(settlement.costs))

    def _report(self, call: Call, report: pb.ReportRequest) -> None:
        if report.status and not 100 <= report.status <= 999:
            raise Mistake(f"{report.status} is not an HTTP status")
        replier, costs = _Replier(call, api_reply.encode_reported), read_costs(report.costs)
        ticket, follow_ups = report.ticket.encode(), self._limiter.follow_ups
        if not follow_ups.report(ticket, report.status, costs, replier, call.timeout):
            raise Mistake("this is not a ticket")

    def _usage(self, call: Call, asked: pb.UsageRequest) -> None:
        replier = _Replier(call, api_reply.encode_usage)
        self._limiter.usage(read_caller(asked, replier, call.timeout))

    def _pause(self, call: Call, asked: pb.PauseRequest) -> None:
        if asked.duration_ms > MAX_PAUSE_DAYS * DAY_US // 1000:
            raise Mistake(f"a pause lasts {MAX_PAUSE_DAYS} days at most")
        request = read_caller(asked, _Replier(call, lambda _: b""), call.timeout)
        if not self._limiter.pause(request, asked.duration_ms):
            raise Mistake("these attributes meet no limit that has `pausable: true`")
