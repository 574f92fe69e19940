"""Clients for your own tests. They need no service, and answer as they are told to."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ratekeeper._async import AsyncClient
from ratekeeper._base import BaseClient
from ratekeeper._costs import PLAIN, plain_number
from ratekeeper._failures import Unavailable
from ratekeeper._sync import Client
from ratekeeper._transport import Transport
from ratekeeper._types import Policy, Usage
from ratekeeper.v1 import limiter_pb2 as pb

__all__ = ["Call", "FakeAsyncClient", "FakeClient", "Pause", "Report"]


@dataclass
class Call:
    """A check that the double was asked for, as its `calls` lists it."""

    attributes: dict[str, str]
    """The check's attributes as text. Of a repeated one, this has the last value."""
    cost: float | dict[str, float] = 1
    """The cost that the check stated: a number, or a dict if it had names."""
    settled_cost: float | dict[str, float] | None = None
    """The cost that replaced the estimate, or None if none has."""


@dataclass
class Report:
    """What the double was told of a response, as its `reports` lists it."""

    attributes: dict[str, str]
    """The attributes of the check whose response this was."""
    status: int | None = None
    """The HTTP status, or None if none was reported."""
    costs: dict[str, float] = field(default_factory=dict)
    """The reported amounts, by name."""


@dataclass
class Pause:
    """A pause that the double was asked for, as its `pauses` lists it. It changes no answer."""

    attributes: dict[str, str]
    """The attributes that were to be paused."""
    seconds: float
    """How long the pause was to last."""


def _attributes_in(request: pb.CheckRequest | pb.PauseRequest) -> dict[str, str]:
    return {each.name: each.raw_value.decode(errors="replace") for each in request.attributes}


def _named(costs: Mapping[str, float]) -> dict[str, float]:
    return {name: plain_number(amount) for name, amount in costs.items()}


def _cost_in(request: pb.CheckRequest | pb.SettleRequest) -> float | dict[str, float]:
    named = _named(request.costs)
    if not named:
        return request.cost if request.HasField("cost") else 1
    return named[PLAIN] if list(named) == [PLAIN] else named


def _encoded(usage: Usage) -> pb.LimitUsage:
    fields = asdict(usage)
    for name in "reset_after", "period", "banned_for":
        fields[f"{name}_ms"] = round(fields.pop(name) * 1000)
    return pb.LimitUsage(**fields)


class _Fake(BaseClient):
    """What both doubles share: their answers, and the record of what they were asked."""

    _knows_rules = False

    def __init__(self, *, domain: str = "test", on_failure: Policy = "open") -> None:
        """Make a double. `on_failure` is the policy that decides after `fail`, as in a Client."""
        super().__init__(domain=domain, on_failure=on_failure)
        self.calls: list[Call] = []
        """Every check so far, in order, whatever its answer was."""
        self.reports: list[Report] = []
        """Every report so far, in order."""
        self.pauses: list[Pause] = []
        """Every pause so far, in order."""
        self.usages: list[Usage] = []
        """What `usage` returns, whoever it is asked about. Set it yourself."""
        self._leases: set[str] = set()
        self._answer: pb.Decision | None = None
        self.allow()

    @property
    def held(self) -> int:
        """How many `hold` blocks are open."""
        return len(self._leases)

    def allow(self, *, remaining: int = 99) -> None:
        """Allow every check from now on. Each decision has this `remaining`, which never falls."""
        state = pb.LimitState(
            name="test", remaining=remaining, count=remaining + 1, period_ms=60_000
        )
        self._answer_with(pb.Decision(allowed=True, limit=state))

    def refuse(self, *, retry_after: float = 60, limit: str = "test", status: int = 429) -> None:
        """Refuse every check from now on, as a rate limit would.

        retry_after: the seconds that each decision says to wait. They do not run down.
        limit: the name of the limit that refuses.
        status: the HTTP status of the decision's `response`.
        """
        wait_ms = round(retry_after * 1000)
        state = pb.LimitState(name=limit, reset_after_ms=wait_ms, count=100, period_ms=60_000)
        self._answer_with(
            pb.Decision(
                reason=pb.Decision.RATE,
                limit=state,
                retry_after_ms=wait_ms,
                response=pb.Response(status=status),
                counts_refusals=True,  # This keeps every call from being answered by the cache.
            )
        )

    def fail(self) -> None:
        """Act as if the service were away, until `allow` or `refuse` is called.

        The failure policy decides each check, `usage` raises Unavailable, and `pause` returns
        false.
        """
        self._answer_with(None)

    def _answer_with(self, answer: pb.Decision | None) -> None:
        self._answer = answer
        self._connected().cache.clear()

    def _new_transport(self) -> Transport:
        return _FakeTransport(self)

    def _decide(self, request: pb.CheckRequest) -> pb.Decision:
        self.calls.append(Call(_attributes_in(request), _cost_in(request)))
        decision = pb.Decision()
        if self._answer is None:
            decision.error.code = 14  # UNAVAILABLE
            return decision
        decision.CopyFrom(self._answer)
        if decision.allowed:
            decision.ticket = str(len(self.calls))
        if decision.allowed and request.estimate:
            decision.receipt = b"%d" % len(self.calls)
        if decision.allowed and request.hold:
            decision.lease, decision.lease_ms = str(len(self.calls)), 60_000
            self._leases.add(decision.lease)
        return decision

    def _reply(self, method: str, request: bytes) -> Any:
        if method == "Check":
            return self._decide(pb.CheckRequest.FromString(request))
        if method == "CheckMany":
            checks = pb.CheckManyRequest.FromString(request).checks
            return pb.CheckManyResponse(decisions=map(self._decide, checks))
        if method == "Settle":
            settled = pb.SettleRequest.FromString(request)
            call = self.calls[int(settled.receipt) - 1]
            is_first = call.settled_cost is None
            if is_first:
                call.settled_cost = _cost_in(settled)
            return pb.SettleResponse(settled=is_first)
        if method == "Report":
            told = pb.ReportRequest.FromString(request)
            attributes = self.calls[int(told.ticket) - 1].attributes
            self.reports.append(Report(attributes, told.status or None, _named(told.costs)))
            return pb.ReportResponse(reported=True)
        if method in ("Usage", "Pause") and self._answer is None:
            raise Unavailable("the double was told to fail")
        if method == "Pause":
            asked = pb.PauseRequest.FromString(request)
            self.pauses.append(Pause(_attributes_in(asked), asked.duration_ms / 1000))
            return pb.PauseResponse()
        if method == "Usage":
            return pb.UsageResponse(limits=map(_encoded, self.usages))
        if method == "Release":
            self._leases.discard(pb.LeaseRequest.FromString(request).lease)
        return pb.LeaseResponse(held=True)


class _FakeTransport(Transport):
    def __init__(self, fake: _Fake) -> None:
        self._fake = fake
        self._endpoints = []

    @property
    def is_away(self) -> bool:
        return False

    def call[T](self, method: str, request: bytes, parse: Callable[[bytes], T]) -> T:
        return parse(self._fake._reply(method, request).SerializeToString())

    def start[T](
        self,
        method: str,
        request: bytes,
        parse: Callable[[bytes], T],
        done: Callable[[T | Exception], object],
    ) -> None:
        try:
            done(self.call(method, request, parse))
        except Unavailable as error:
            done(error)


class FakeClient(_Fake, Client):
    """A Client that needs no service, and allows everything until told otherwise.

    It counts nothing and reads no rules. Choose its answer with `allow`, `refuse` or `fail`, and
    see what your code asked in `calls`, `reports`, `pauses` and `held`.
    """


class FakeAsyncClient(_Fake, AsyncClient):
    """An AsyncClient that needs no service, and allows everything until told otherwise.

    It counts nothing and reads no rules. Choose its answer with `allow`, `refuse` or `fail`, which
    are not awaited, and see what your code asked in `calls`, `reports`, `pauses` and `held`.
    """
