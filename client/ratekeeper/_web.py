"""What the framework adapters share."""

from collections.abc import Callable, Collection, Iterable
from typing import Final, Generic, TypeVar

from ratekeeper._shedder import Priority, Shedder
from ratekeeper._types import Attributes, Decision, Reason, Response, Value
from ratekeeper.shared.pages import page

C = TypeVar("C")
R = TypeVar("R")

_READS: Final = "GET", "HEAD", "OPTIONS"


def request_attributes(
    peer: str | None,
    method: str,
    target: bytes,
    headers: Iterable[tuple[str, bytes]],
    wanted: Collection[str] | None,
) -> dict[str, Value | list[Value]]:
    """Header names are in lower case."""
    sent: dict[str, list[Value]] = {}
    hops = []
    for name, value in headers:
        if name == "x-forwarded-for":
            hops.append(value)
        elif name == "host":
            sent.setdefault("host", []).append(value)
        if wanted is None or name in wanted:
            sent.setdefault(f"header:{name}", []).append(value)
    # The service reads this from the right, so the header counts only if the peer is trusted.
    hops.append((peer or "127.0.0.1").encode())  # no address means a Unix socket
    return {"client_ip": b",".join(hops), "method": method, "path": target, **sent}


def refusal_page(decision: Decision) -> tuple[int, list[tuple[str, str]], bytes]:
    status, headers, body = page(decision.response or Response(), list(decision.headers().items()))
    return status, [*headers, ("Content-Length", str(len(body)))], body


class Options(Generic[C, R]):
    """For a client C, and a framework whose request is an R."""

    def __init__(
        self,
        client: C | None = None,
        *,
        attributes: Callable[[R], Attributes] | None = None,
        headers: Collection[str] | None = None,
        shedder: Shedder | None = None,
        priority: Callable[[R], Priority | None] | None = None,
    ) -> None:
        if client is None and shedder is None:
            raise ValueError("give a client, a shedder, or both")
        if isinstance(headers, str):
            raise TypeError("`headers` is a list of names")
        self.client = client
        self.shedder = shedder
        self.headers = None if headers is None else {name.lower() for name in headers}
        self._attributes = attributes
        self._priority = priority

    def shed(self, request: R, method: str) -> Decision | None:
        if self.shedder is None:
            return None
        priority = self._priority(request) if self._priority else None
        if priority is None:
            priority = Priority.READ if method in _READS else Priority.WRITE
        if self.shedder.admits(priority):
            return None
        return Decision(False, Reason.UNAVAILABLE, retry_after=1.0, response=Response(503))

    def attributes(self, request: R, usual: Attributes) -> Attributes:
        return {**usual, **self._attributes(request)} if self._attributes else usual
