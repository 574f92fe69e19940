"""Opens connections to Redis, and checks that the server will do."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Final, cast

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from ratekeeper_server.store.link import Link, StoreError
from ratekeeper_server.store.script import SOURCE, Script
from ratekeeper_server.store.topology import Node, Topology

OLDEST: Final = 7
_NEEDS: Final = f"Ratekeeper needs Redis {OLDEST} or later, or Valkey"


class StoreUnfit(StoreError):
    """Waiting will not help: the set-up is wrong."""


class IsCluster(StoreUnfit):
    """Connect again, once for each hash tag."""


class Store:
    def __init__(self, url: str, script: Script, timeout: float) -> None:
        self.script = script
        self.timeout = timeout
        try:
            self._topology = Topology(url)
        except ValueError as error:
            raise StoreUnfit(error) from None
        self._open: dict[int | None, tuple[Node, AbstractConnection]] = {}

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

    async def connect(self, tag: int | None, on_replies: Callable[[list[bytes]], None]) -> Link:
        """Open a new connection to a tag's server, and see the script run on it."""
        try:
            async with self._attempt():
                if tag in self._open:
                    await self._open[tag][1].disconnect(nowait=True)
                node = await self._topology.owner(tag)
                connection = self._topology.connection(node)
                self._open[tag] = node, connection
                await connection.connect()
                await _check_server(connection, is_cluster_known=tag is not None)
                await _ask(connection, "SCRIPT", "LOAD", SOURCE)
                await _ask(connection, *self.script.probe(tag or 0))
        except StoreError as error:
            if tag is None and not isinstance(error, IsCluster):
                self._topology.try_another_seed()
            raise
        writer = cast(asyncio.StreamWriter, connection._writer)
        if writer.is_closing():
            raise StoreError("the connection was closed")
        return Link(cast(asyncio.Transport, writer.transport), on_replies)

    async def has_moved(self, tag: int | None) -> bool:
        """A primary that was replaced may not know it, and go on taking writes."""
        with suppress(StoreError):
            async with self._attempt():
                return await self._topology.owner(tag) != self._open[tag][0]
        return False

    async def evicted_keys(self) -> int:
        total = 0
        async with self._attempt():
            for node in await self._topology.primaries():
                async with self._topology.client(node) as client:
                    total += (await client.info("stats"))["evicted_keys"]
        return total

    async def close(self) -> None:
        for _, connection in self._open.values():
            await connection.disconnect(nowait=True)


async def _ask(connection: AbstractConnection, *command: str | bytes) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def _check_server(connection: AbstractConnection, is_cluster_known: bool) -> None:
    try:
        fields = await _ask(connection, "HELLO", "2")
    except exceptions.ResponseError as error:
        if "unknown command" not in str(error):
            raise
        raise StoreUnfit(f"this server is older than Redis 6; {_NEEDS}") from None
    hello = dict(zip(fields[::2], fields[1::2], strict=True))
    version, mode = hello[b"version"].decode(), hello[b"mode"].decode()
    if int(version.split(".")[0]) < OLDEST:
        raise StoreUnfit(f"this server is Redis {version}; {_NEEDS}")
    if mode == "sentinel":
        raise StoreUnfit("this server is a sentinel; use redis+sentinel://HOST:PORT/NAME")
    if mode == "cluster" and not is_cluster_known:
        raise IsCluster("this server has become part of a cluster; restart Ratekeeper")
