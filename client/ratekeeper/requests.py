"""An adapter for requests that keeps all your processes within a vendor's limit.

docs/vendors.md and docs/pacing.md are its manual.
"""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter, HTTPAdapter
from requests.exceptions import UnrewindableBodyError
from requests.utils import rewind_body

from ratekeeper._sync import Client
from ratekeeper._types import Limits
from ratekeeper._vendors.pacer import Exchange, Options, Pacer
from ratekeeper._vendors.waiting import Blocking, finish

__all__ = ["PacedAdapter"]


class PacedAdapter(BaseAdapter):
    """Sends each call in its turn, and pauses every process when the vendor answers 429.

    Mount it on a requests.Session, at the vendor's URL. For httpx, use ratekeeper.httpx.
    """

    def __init__(
        self,
        limiter: Client,
        limit: Limits | None = None,
        *,
        adapter: BaseAdapter | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Make an adapter. Times are in seconds.

        limiter: the Client through which your processes share their turns.
        limit: what the vendor allows, such as Limit("60/m"), or a list. A plain rate is kept as an
            even pace. By default, the domain's rules apply.
        adapter: the one that sends the calls, with your settings for pools.
        attributes: whose count it is, as a mapping or a function of the request. If that returns
            None, the call is not paced. The default is the request's host.
        max_wait: how long a call may wait for its turn. By default there is no bound.
        jitter: how much later than its turn a call may reach the vendor. The default is 0.25.
        retries: how often a call is sent again after a pause. The default is 2.
        pause_on: the statuses that pause every process. The default is [429].
        pause_on_retry_after: those that do so only with a Retry-After. The default is [503].
        default_pause: the pause if Retry-After is missing or garbled. The default is 10.
        max_pause: the longest pause. The default is 300.

        Raises TypeError for the wrong kind of client, and ValueError for a number out of range.
        """
        super().__init__()
        self._pacer = Pacer(Blocking(limiter), limit, **options)
        self._adapter = adapter or HTTPAdapter()

    def send(
        self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any
    ) -> Response:
        """Send a request in its turn, and return the vendor's last response.

        Raises RateLimited if no turn comes within `max_wait`, or if no wait would help.
        """
        send = partial(self._adapter.send, request, stream, *args, **kwargs)
        response = finish(self._pacer.call(_Exchange(request, send, stream)))
        # Digest authentication sends its second request through this attribute.
        response.connection = self  # type: ignore[assignment]
        return response

    def close(self) -> None:
        """Close the inner adapter. The limiter stays open, since others may share it."""
        self._adapter.close()


@dataclass
class _Exchange(Exchange[PreparedRequest, Response]):
    request: PreparedRequest
    send_now: Callable[[], Response]
    is_streamed: bool

    async def send(self) -> Response:
        return self.send_now()

    async def discard(self, response: Response) -> None:
        response.close()

    def rewind(self) -> bool:
        if not isinstance(self.request.body, bytes | str | None):
            try:
                rewind_body(self.request)
            except UnrewindableBodyError:
                return False
        return True

    async def release_after(self, response: Response, slots: AsyncExitStack) -> None:
        if not self.is_streamed:
            _ = response.content  # The session would read it next, after the slots had gone.
        elif release_connection := getattr(response.raw, "release_conn", None):
            held = slots.pop_all()

            def release() -> None:
                try:
                    release_connection()
                finally:
                    finish(held.aclose())

            # urllib3 calls this at the body's end, and requests when the response is closed.
            response.raw.release_conn = release  # type: ignore[method-assign]
