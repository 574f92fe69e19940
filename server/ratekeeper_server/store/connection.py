"""Opens connections to Redis, and checks that the server will do."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Final, cast
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.maint_notifications import MaintNotificationsConfig

from ratekeeper_server.store.link import Link, StoreError
from ratekeeper_server.store.script import SOURCE, Script

OLDEST: Final = 7
_NEEDS: Final = f"Ratekeeper needs Redis {OLDEST} or later, or Valkey"
_OPTIONS: Final[Any] = {
    "retry": Retry(NoBackoff(), 0),  # the engine tries again, and sooner
    "decode_responses": False,
    "protocol": 2,
    "driver_info": None,
    "maint_notifications_config": MaintNotificationsConfig(enabled=False),
}


class StoreUnfit(StoreError):
    """Waiting will not help: the set-up is wrong."""


def _check_url(url: str) -> None:
    # The message must not repeat any part of the URL, which may hold a password.
    try:
        parts = urlsplit(url)
        is_good = parts.scheme in ("redis", "rediss", "unix") and parts.port != 0
    except ValueError:
        is_good = False
    if not is_good or "@" in parts.path + parts.fragment:
        raise StoreUnfit(
            "for Redis, use redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH or embedded, "
            "and percent-encode a password that has / ? or #"
        )


class Store:
    def __init__(self, url: str, script: Script, timeout: float) -> None:
        self.script = script
        self.timeout = timeout
        _check_url(url)
        try:
            self._pool = ConnectionPool(**parse_url(url) | _OPTIONS)
            self._connection = self._pool.connection_class(**self._pool.connection_kwargs)
        except (TypeError, ValueError, exceptions.RedisError) as error:
            raise StoreUnfit(f"the Redis URL has a bad option: {error}") from None

    @asynccontextmanager
    async def _attempt(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.timeout):
                yield
        except TimeoutError:
            raise StoreError(f"no answer within {self.timeout:g} s") from None
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            raise StoreUnfit(f"Redis refused our credentials: {error}") from None
        except (exceptions.RedisError, OSError) as error:
            raise StoreError(str(error)) from None

    async def _ask(self, *command: str | bytes) -> Any:
        await self._connection.send_command(*command)
        return await self._connection.read_response()

    async def connect(self, on_replies: Callable[[list[bytes]], None]) -> Link:
        """Open a new connection, and see the script run on it."""
        async with self._attempt():
            await self._connection.disconnect(nowait=True)
            await self._connection.connect()
            await self._check_server()
            await self._ask("SCRIPT", "LOAD", SOURCE)
            await self._ask(*self.script.probe())
        writer = cast(asyncio.StreamWriter, self._connection._writer)
        if writer.is_closing():
            raise StoreError("the connection was closed")
        return Link(cast(asyncio.Transport, writer.transport), on_replies)

    async def _check_server(self) -> None:
        try:
            fields = await self._ask("HELLO", "2")
        except exceptions.ResponseError as error:
            if "unknown command" not in str(error):
                raise
            raise StoreUnfit(f"this server is older than Redis 6; {_NEEDS}") from None
        hello = dict(zip(fields[::2], fields[1::2], strict=True))
        version, mode = hello[b"version"].decode(), hello[b"mode"].decode()
        if int(version.split(".")[0]) < OLDEST:
            raise StoreUnfit(f"this server is Redis {version}; {_NEEDS}")
        if mode != "standalone":
            raise StoreUnfit(f"this server runs in {mode} mode; use a single Redis")

    async def evicted_keys(self) -> int:
        async with self._attempt():
            return int((await Redis(connection_pool=self._pool).info("stats"))["evicted_keys"])

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
        await self._pool.disconnect()
