"""Sends one HTTP call in its turn, and decides what to do about the vendor's answer."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from math import inf
from typing import Any, Final, Protocol, TypedDict
from urllib.parse import urlsplit

from ratekeeper._base import MAX_PAUSE
from ratekeeper._callbacks import refuse_async, resolved
from ratekeeper._types import Attributes, Limits
from ratekeeper._vendors.limits import stages_of
from ratekeeper._vendors.retry_after import retry_after
from ratekeeper._vendors.turns import Turns
from ratekeeper._vendors.waiting import Awaiting, Blocking

_IDEMPOTENT: Final = {"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"}
_USUAL_PORTS: Final = {"http": 80, "https": 443}


class _Request(Protocol):
    @property
    def method(self) -> str | None: ...
    @property
    def url(self) -> object: ...


class _Response(Protocol):
    @property
    def status_code(self) -> int: ...
    @property
    def headers(self) -> Mapping[str, str]: ...


type Source = Attributes | Callable[[Any], Attributes | Awaitable[Attributes | None] | None]


class Options(TypedDict, total=False):
    """The keywords of each transport and adapter. `Pacer` has their defaults."""

    attributes: Source
    max_wait: float | None
    jitter: float
    retries: int
    pause_on: Collection[int]
    pause_on_retry_after: Collection[int]
    default_pause: float
    max_pause: float


class Exchange[Q: _Request, R: _Response](ABC):
    """One request, and how its HTTP library sends it."""

    request: Q

    @abstractmethod
    async def send(self) -> R: ...

    @abstractmethod
    async def discard(self, response: R) -> None:
        """Close a response that the caller will never see."""

    @abstractmethod
    def rewind(self) -> bool:
        """Make the body ready to be sent again, and return whether it is."""

    @abstractmethod
    async def release_after(self, response: R, slots: AsyncExitStack) -> None:
        """Take over the slots, if the response's body has yet to be read."""


def by_host(request: _Request) -> Attributes:
    """Name the host alike for every library, with its port if that is not the usual one."""
    url = urlsplit(str(request.url))
    is_usual = url.port in (None, _USUAL_PORTS.get(url.scheme))
    return {"host": url.hostname if is_usual else f"{url.hostname}:{url.port}"}


@dataclass
class Pacer:
    """The settings of one transport or adapter. docs/pacing.md says what each means."""

    waiter: Blocking | Awaiting
    limit: Limits | None
    attributes: Source = by_host
    max_wait: float | None = None
    jitter: float = 0.25
    retries: int = 2
    pause_on: Collection[int] = (429,)
    pause_on_retry_after: Collection[int] = (503,)
    default_pause: float = 10
    max_pause: float = 300

    def __post_init__(self) -> None:
        for name in "jitter", "default_pause", "max_pause":
            if not 0 <= getattr(self, name) <= MAX_PAUSE:
                raise ValueError(f"{name} must be from 0 to {MAX_PAUSE:,} seconds")
        if not (self.max_wait is None or self.max_wait >= 0):
            raise ValueError("max_wait must be None, or 0 seconds or more")
        if not (isinstance(self.retries, int) and self.retries >= 0):
            raise ValueError("retries must be a whole number, 0 or more")
        if not all(isinstance(each, int) for each in (*self.pause_on, *self.pause_on_retry_after)):
            raise TypeError("a status is a whole number, as in pause_on=[420, 429]")
        if isinstance(self.waiter, Blocking):
            refuse_async(self.attributes, "for blocking calls, `attributes`")
        self._stages = stages_of(self.limit, self.jitter)

    async def call[Q: _Request, R: _Response](self, exchange: Exchange[Q, R]) -> R:
        """Return the vendor's last response. Raises RateLimited if no turn comes in time."""
        source = self.attributes
        attributes = await resolved(source(exchange.request)) if callable(source) else source
        if attributes is None:
            return await exchange.send()
        max_wait = inf if self.max_wait is None else self.max_wait
        turns = Turns(self.waiter, attributes, self._stages, max_wait, self.jitter)
        retries = self.retries
        while True:
            async with AsyncExitStack() as slots, AsyncExitStack() as unwanted:
                has_slots = await turns.take(slots)
                response = await exchange.send()
                unwanted.push_async_callback(exchange.discard, response)
                if (seconds := self._pause_for(response)) is not None:
                    await turns.pause(min(seconds, self.max_pause))
                    is_soon = seconds <= min(self.max_pause, turns.time_left)
                    if retries and is_soon and _can_repeat(exchange, response):
                        retries -= 1
                        continue
                if has_slots:
                    await exchange.release_after(response, slots)
                unwanted.pop_all()
                return response

    def _pause_for(self, response: _Response) -> float | None:
        status, headers = response.status_code, response.headers
        if status in self.pause_on or (
            status in self.pause_on_retry_after and "Retry-After" in headers
        ):
            asked = retry_after(headers)
            return min(self.default_pause, self.max_pause) if asked is None else asked
        return None


def _can_repeat[Q: _Request, R: _Response](exchange: Exchange[Q, R], response: R) -> bool:
    # A vendor that answers 4xx has done nothing, but one that answers 5xx may have.
    is_safe = response.status_code < 500 or exchange.request.method in _IDEMPOTENT
    return is_safe and exchange.rewind()
