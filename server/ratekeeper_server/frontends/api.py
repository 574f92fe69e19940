"""Our own gRPC API, ratekeeper.v1.Limiter."""

from collections.abc import Callable
from typing import Any, Final

from google.protobuf.message import DecodeError, Message

from ratekeeper.shared.bounds import MAX_PAUSE_DAYS
from ratekeeper.shared.wire import field
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper.v1 import undecoded_pb2
from ratekeeper_server.frontends import api_reply
from ratekeeper_server.frontends.api_request import Mistake, read_caller, read_check, read_costs
from ratekeeper_server.frontends.call import Call
from ratekeeper_server.limiter import Limiter, Request, UnknownDomain, Verdict, receipts
from ratekeeper_server.model import DAY_US, MAX_COST
from ratekeeper_server.rpc.grpc_method import MAX_MESSAGE, Method, Status
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.text import printable

SERVICE: Final = "ratekeeper.v1.Limiter"
MAX_CHECKS: Final = 1000


def _status_of(mistake: Exception) -> tuple[Status, str]:
    is_unknown = isinstance(mistake, UnknownDomain)
    return Status.NOT_FOUND if is_unknown else Status.INVALID_ARGUMENT, printable(str(mistake))


def _method[M: Message](kind: type[M], handle: Callable[[Call, M], object]) -> Method:
    def on_message(call: Call, message: bytes) -> None:
        try:
            handle(call, kind.FromString(message))
        except DecodeError as error:
            call.fail(Status.INVALID_ARGUMENT, f"not a {kind.__name__}: {error}")
        except (Mistake, UnknownDomain) as mistake:
            call.fail(*_status_of(mistake))
        except TooLarge as what:
            call.fail(Status.INVALID_ARGUMENT, f"the request has more than {what}")

    return Method([on_message])


class _Replier:
    """Answers a call that has one verdict."""

    __slots__ = ("_call", "_encode")

    def __init__(self, call: Call, encode: Callable[[Verdict], bytes] = api_reply.encode) -> None:
        self._call, self._encode = call, encode

    def reply(self, verdict: Verdict) -> bool:
        return self._call.reply(self._encode(verdict))

    def send(self, decision: bytes) -> None:
        self._call.reply(decision)

    def fail(self, reason: str) -> None:
        self.send_error(Status.UNAVAILABLE, reason)

    def send_error(self, status: Status, message: str) -> None:
        self._call.fail(status, message)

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

    def send(self, decision: bytes) -> None:
        self._answers.add(self._position, decision)

    def fail(self, reason: str) -> None:
        self.send_error(Status.UNAVAILABLE, reason)

    def send_error(self, status: Status, message: str) -> None:
        self.send(pb.Decision(error=pb.Error(code=status, message=message)).SerializeToString())

    def if_unheard(self, undo: Callable[[], object]) -> None:
        self._answers.undos.append(undo)


type _CheckReplier = _Replier | _ManyReplier


class ApiService:
    """Serves ratekeeper.v1.Limiter."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        steps = self._read_lone, self._match, self._charge
        methods = {
            "Check": Method(steps, on_too_large=self._too_large),
            "CheckMany": _method(undecoded_pb2.CheckManyRequest, self._check_many),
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

    def _read_lone(self, call: Call, message: bytes) -> Request | None:
        return self._read(call, message, _Replier(call))

    def _read(self, call: Call, message: bytes, replier: _CheckReplier) -> Request | None:
        """Return a check's request, unless it is a mistake or may lack what the rules read."""
        try:
            request, covers = read_check(message, replier, call)
        except DecodeError as error:
            replier.send_error(Status.INVALID_ARGUMENT, f"not a CheckRequest: {error}")
        except Mistake as mistake:
            replier.send_error(*_status_of(mistake))
        else:
            reads = self._limiter.reads(request.domain) if covers else None
            if not reads or reads.version in covers:
                return request
            replier.send(api_reply.encode_incomplete(reads))
        return None

    def _match(self, call: Call, request: Request) -> Request | None:
        replier: Any = request.replier  # A traced limiter puts one of its own in this one's place.
        try:
            return self._limiter.match(request)
        except UnknownDomain as mistake:
            replier.send_error(*_status_of(mistake))
            return None

    def _charge(self, call: Call, request: Request) -> None:
        self._limiter.charge(request)

    def _check_many(self, call: Call, many: undecoded_pb2.CheckManyRequest) -> None:
        """Take the checks through each step together, as `Method` does with separate calls."""
        if not 0 < (count := len(many.checks)) <= MAX_CHECKS:
            raise Mistake(f"send from 1 to {MAX_CHECKS} checks")
        answers = _Answers(call, count)
        read = [
            self._read(call, check, _ManyReplier(answers, position))
            for position, check in enumerate(many.checks[:])
        ]
        matched = [self._match(call, each) for each in read if each]
        for request in filter(None, matched):
            self._limiter.charge(request)

    def _renew(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.renew(request.lease.encode(), replier, call.timeout):
            raise Mistake("this is not a lease")

    def _release(self, call: Call, request: pb.LeaseRequest) -> None:
        replier = _Replier(call, api_reply.encode_held)
        if not self._limiter.follow_ups.release([request.lease.encode()], replier, call.timeout):
            raise Mistake("this is not a lease")

    def _settle(self, call: Call, settlement: pb.SettleRequest) -> None:
        replier = _Replier(call, api_reply.encode_settled)
        try:
            receipt = receipts.read(settlement.receipt)
            request, _ = read_check(receipt.restated, replier, call)
        except ValueError, DecodeError:
            raise Mistake("this is not a receipt") from None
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
        self._limiter.usage(read_caller(asked, replier, call))

    def _pause(self, call: Call, asked: pb.PauseRequest) -> None:
        if asked.duration_ms > MAX_PAUSE_DAYS * DAY_US // 1000:
            raise Mistake(f"a pause lasts {MAX_PAUSE_DAYS} days at most")
        request = read_caller(asked, _Replier(call, lambda _: b""), call)
        if not self._limiter.pause(request, asked.duration_ms):
            raise Mistake("these attributes meet no limit that has `pausable: true`")
