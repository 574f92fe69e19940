"""Clients for your own tests. They need no service, and answer as they are told to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ratekeeper._async import AsyncClient
from ratekeeper._base import BaseClient
from ratekeeper._failures import Unavailable
from ratekeeper._sync import Client
from ratekeeper._transport import Transport
from ratekeeper._types import Policy
from ratekeeper.v1 import limiter_pb2 as pb

__all__ = ["Call", "FakeAsyncClient", "FakeClient"]

T = TypeVar("T")


@dataclass
class Call:
    attributes: dict[str, str]  # of a repeated one, the last value
    cost: int = 1
    settled_cost: int | None = None


class _Fake(BaseClient):
    def __init__(self, *, domain: str = "test", on_failure: Policy = "open") -> None:
        super().__init__(domain=domain, on_failure=on_failure)
        self.calls: list[Call] = []  # every check, whatever its answer
        self._leases: set[str] = set()
        self._answer: pb.Decision | None = None
        self.allow()

    @property
    def held(self) -> int:
        """How many `hold` blocks are open."""
        return len(self._leases)

    def allow(self, *, remaining: int = 99) -> None:
        state = pb.LimitState(
            name="test", remaining=remaining, count=remaining + 1, period_ms=60_000
        )
        self._answer_with(pb.Decision(allowed=True, limit=state))

    def refuse(self, *, retry_after: float = 60, limit: str = "test", status: int = 429) -> None:
        wait_ms = round(retry_after * 1000)
        state = pb.LimitState(name=limit, reset_after_ms=wait_ms, count=100, period_ms=60_000)
        self._answer_with(
            pb.Decision(
                reason=pb.Decision.RATE,
                limit=state,
                retry_after_ms=wait_ms,
                response=pb.Response(status=status),
                counts_refusals=True,  # so that no call is answered from the cache
            )
        )

    def fail(self) -> None:
        """Act as if the service were away, so that the failure policy decides."""
        self._answer_with(None)

    def _answer_with(self, answer: pb.Decision | None) -> None:
        self._answer = answer
        self._connected().cache.clear()

    def _new_transport(self) -> Transport:
        return _FakeTransport(self)

    def _decide(self, request: pb.CheckRequest) -> pb.Decision:
        sent = {each.name: each.raw_value.decode(errors="replace") for each in request.attributes}
        self.calls.append(Call(sent, request.cost))
        decision = pb.Decision()
        if self._answer is None:
            decision.error.code = 14  # UNAVAILABLE
            return decision
        decision.CopyFrom(self._answer)
        if decision.allowed:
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
                call.settled_cost = settled.cost
            return pb.SettleResponse(settled=is_first)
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

    def call(self, method: str, request: bytes, parse: Callable[[bytes], T]) -> T:
        return parse(self._fake._reply(method, request).SerializeToString())

    def start(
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
    """A Client that allows everything until told otherwise."""


class FakeAsyncClient(_Fake, AsyncClient):
    """An AsyncClient that allows everything until told otherwise."""
