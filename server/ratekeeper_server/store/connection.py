"""The connection to Redis. It never sends a script call twice, unless Redis says it did not run."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final, cast

import hiredis
from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.maint_notifications import MaintNotificationsConfig

from ratekeeper_server.store.script import SOURCE, Script

_pack: Final = cast(Callable[[tuple[bytes, ...]], bytes], hiredis.pack_command)
_OLDEST: Final = 7
_NEEDS: Final = f"Ratekeeper needs Redis {_OLDEST} or later, or Valkey"


class StoreError(Exception):
    """Redis did not answer, or answered with an error."""


class StoreSilent(StoreError):
    """Redis did not answer in time."""


class StoreUnfit(StoreError):
    """Waiting will not help: the set-up is wrong."""


class Store:
    def __init__(self, url: str, script: Script, timeout: float) -> None:
        self.script = script
        self._timeout = timeout
        options: dict[str, Any] = {
            **parse_url(url),
            # After the URL's options, since a retry could charge twice.
            "retry": Retry(NoBackoff(), 0),
            "retry_on_timeout": False,
            "retry_on_error": [],
            "decode_responses": False,
            "protocol": 2,
            "driver_info": None,
            "maint_notifications_config": MaintNotificationsConfig(enabled=False),
            "socket_timeout": None,  # costs a task for each write; we time whole rounds
        }
        self._pool = ConnectionPool(**options)
        self._connection = self._pool.connection_class(**self._pool.connection_kwargs)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise StoreSilent(f"no answer within {self._timeout:g} s") from None
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            raise StoreUnfit(f"Redis refused our credentials: {error}") from None
        except (exceptions.RedisError, OSError) as error:
            raise StoreError(str(error)) from None

    async def _ask(self, *command: str | bytes) -> Any:
        await self._connection.send_command(*command)
        return await self._connection.read_response()

    async def connect(self) -> None:
        """Open a new connection, and see the script run on it."""
        with self._errors():
            await self._connection.disconnect(nowait=True)
            async with asyncio.timeout(self._timeout):
                await self._connection.connect_check_health(check_health=False)
                await self._check_server()
                await self._ask("SCRIPT", "LOAD", SOURCE)
                await self._ask(*self.script.command([]))

    async def _check_server(self) -> None:
        try:
            fields = await self._ask("HELLO", "2")
        except exceptions.ResponseError as error:
            if "unknown command" not in str(error):
                raise
            raise StoreUnfit(f"this server is older than Redis 6; {_NEEDS}") from None
        hello = dict(zip(fields[::2], fields[1::2], strict=True))
        version = hello[b"version"].decode()
        if int(version.split(".")[0]) < _OLDEST:
            raise StoreUnfit(f"this server is Redis {version}; {_NEEDS}")
        if hello[b"mode"] != b"standalone":
            raise StoreUnfit(
                f"this server runs in {hello[b'mode'].decode()} mode; use a single Redis"
            )

    async def is_stale(self) -> bool:
        """Whether Redis closed the connection while it was idle."""
        try:
            return bool(await self._connection.can_read())
        except exceptions.RedisError:
            return True

    async def run(self, commands: list[tuple[bytes, ...]]) -> list[bytes]:
        """Run script calls, in one round trip. After an error, connect again."""
        connection = self._connection
        with self._errors():
            async with asyncio.timeout(self._timeout):
                await connection.send_packed_command(map(_pack, commands), False)
                replies = []
                unsent = []
                for index in range(len(commands)):
                    try:
                        replies.append(await connection.read_response())
                    except exceptions.NoScriptError:
                        replies.append(b"")
                        unsent.append(index)
                for index in unsent:
                    # EVAL caches the script, and cannot lose a race with another flush.
                    replies[index] = await self._ask("EVAL", SOURCE, *commands[index][2:])
                return replies

    async def evicted_keys(self) -> int:
        with self._errors():
            async with asyncio.timeout(self._timeout):
                return int((await Redis(connection_pool=self._pool).info("stats"))["evicted_keys"])

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
        await self._pool.disconnect()
