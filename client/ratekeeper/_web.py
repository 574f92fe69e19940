"""What the framework adapters share."""

from collections.abc import Callable, Collection
from typing import Final

from ratekeeper._callbacks import refuse_async
from ratekeeper._request_attributes import cap_of
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._types import Decision, Reason, Response
from ratekeeper.shared.pages import page

type Headers = list[tuple[str, str]]
type Page = tuple[int, Headers, bytes]
"""A page is a response's status, headers and body."""

_READS: Final = "GET", "HEAD", "OPTIONS"


def refusal_page(decision: Decision) -> Page:
    status, headers, body = page(decision.response or Response(), list(decision.headers().items()))
    return status, [*headers, ("Content-Length", str(len(body)))], body


class Options[C, R]:
    """A middleware's options, for a client C and a framework whose request is an R."""

    def __init__(
        self,
        client: C | None = None,
        *,
        headers: Collection[str] | None = None,
        shedder: Shedder | None = None,
        priority: Callable[[R], Priority | None] | None = None,
    ) -> None:
        if client is None and shedder is None:
            raise ValueError("give a client, a shedder, or both")
        refuse_async(priority, "`priority`")
        self.client = client
        self.shedder = shedder
        self.cap = cap_of(headers)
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
