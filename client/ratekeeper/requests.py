"""An adapter for requests that keeps all your processes within a vendor's limit.

docs/vendors.md is its manual.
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
    """Sends each call in its turn, and pauses every process when the vendor answers 429."""

    def __init__(
        self,
        limiter: Client,
        limit: Limits | None = None,
        *,
        adapter: BaseAdapter | None = None,
        **options: Unpack[Options],
    ) -> None:
        """
        limit: what the vendor allows. Without it, the domain's rules apply.
        adapter: the one that sends the calls, with your settings for pools.
        """
        super().__init__()
        self._pacer = Pacer(Blocking(limiter), limit, **options)
        self._adapter = adapter or HTTPAdapter()

    def send(
        self, request: PreparedRequest, stream: bool = False, *args: Any, **kwargs: Any
    ) -> Response:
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
