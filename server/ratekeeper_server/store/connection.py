"""Opens connections to Redis, and checks that the server will do."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Final, cast

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from ratekeeper_server.store.link import Link, Reply, StoreError
from ratekeeper_server.store.script import SOURCE, Script
from ratekeeper_server.store.topology import Node, Topology

OLDEST: Final = 7
MOVE_CHECK_PAUSE: Final = 0.5
_NEEDS: Final = f"Ratekeeper needs Redis {OLDEST} or later, or Valkey"


class StoreUnfit(StoreError):
    """Waiting will not help: the set-up is wrong."""


class IsCluster(StoreUnfit):
    """Connect again, to each shard."""

    def __init__(self, owners: list[Node]) -> None:
        super().__init__("this server has become part of a cluster; restart Ratekeeper")
        self.owners = owners


class Store:
    """Opens connections to Redis, and sends it the commands that are no decisions."""

    def __init__(
        self, url: str, script: Script, timeout: float, memory_cap: int | None = None
    ) -> None:
        """`memory_cap` is in bytes, and takes the place of what each server says."""
        self._memory_cap = memory_cap
        self.script = script
        self.timeout = timeout
        try:
            self.topology = Topology(url)
        except ValueError as error:
            raise StoreUnfit(error) from None
        self._connections: dict[Node, tuple[AbstractConnection, float]] = {}
        self._following: asyncio.Task[None] | None = None  # the loop keeps only a weak reference

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Bounds the time, and turns whatever goes wrong into a StoreError."""
        try:
            async with asyncio.timeout(self.timeout):
                yield
        except TimeoutError:
            raise StoreError(f"no answer within {self.timeout:g} s") from None
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            raise StoreUnfit(f"Redis refused our credentials: {error}") from None
        except (exceptions.AskError, exceptions.TryAgainError):
            raise StoreError("its keys are moving to another shard; try again") from None
        except (exceptions.RedisError, OSError) as error:
            raise StoreError(str(error)) from None

    async def connect(self, on_replies: Callable[[list[Reply]], None]) -> Link:
        """Open a new connection to the primary, and see the script run on it."""
        try:
            async with self.attempt():
                node = await self.topology.primary()
                connection = await self._open(node)
                if await _check_server(connection) == "cluster":
                    await connection.disconnect(nowait=True)
                    raise IsCluster(await self.topology.owners())
                link = await self._warm(connection, 0, on_replies)
        except StoreError as error:
            if not isinstance(error, IsCluster):
                self.topology.try_another_seed()
            raise
        self._following = asyncio.create_task(self._follow(node, link))
        return link

    async def connect_to_shard(
        self, node: Node, tag: int, on_replies: Callable[[list[Reply]], None]
    ) -> Link:
        async with self.attempt():
            connection = await self._open(node)
            await _check_server(connection)
            return await self._warm(connection, tag, on_replies)

    async def primaries(self) -> list[Node]:
        """Looks afresh, and checks that the server will do."""
        for _ in range(self.topology.seeds - 1):
            with suppress(StoreError):
                return await self._primaries()
            self.topology.try_another_seed()
        return await self._primaries()

    async def _primaries(self) -> list[Node]:
        async with self.attempt():
            connection = self.topology.connection(await self.topology.primary())
            try:
                await connection.connect()
                if await _check_server(connection) == "cluster":
                    await self.topology.owners()
            finally:
                await connection.disconnect(nowait=True)
            return await self.topology.primaries()

    async def owners(self) -> list[Node]:
        async with self.attempt():
            return await self.topology.owners()

    async def _open(self, node: Node) -> AbstractConnection:
        connection, made_at = self._connections.get(node, (None, 0.0))
        if connection:
            await connection.disconnect(nowait=True)
        # A new one reads the certificates again, which stalls every call for a moment.
        if not connection or monotonic() > made_at + 10:
            connection = self.topology.connection(node)
            self._connections[node] = connection, monotonic()
        await connection.connect()
        return connection

    async def _warm(
        self, connection: AbstractConnection, tag: int, on_replies: Callable[[list[Reply]], None]
    ) -> Link:
        await _ask(connection, "SCRIPT", "LOAD", SOURCE)
        with suppress(exceptions.AskError, exceptions.TryAgainError):  # MovedError is an AskError
            await _ask(connection, *self.script.probe(tag))
        writer = cast(asyncio.StreamWriter, connection._writer)
        if writer.is_closing():
            raise StoreError("the connection was closed")
        return Link(cast(asyncio.Transport, writer.transport), on_replies)

    async def _follow(self, node: Node, link: Link) -> None:
        """A primary that was replaced may not know it, and go on taking writes."""
        while self.topology.has_sentinels and not link.ended.done():
            with suppress(StoreError):
                async with self.attempt():
                    if await self.topology.primary() != node:
                        link.end(StoreError("another server has taken over"))
            await asyncio.sleep(MOVE_CHECK_PAUSE)

    async def client(self) -> Redis:
        """For Pub/Sub. Use it within `attempt`."""
        return self.topology.client(await self.topology.owner(0))

    async def call(self, tag: int, *command: bytes | str | int) -> Any:
        """A command on a tag's keys that is no decision. Raises StoreError."""
        async with self.attempt():
            node = await self.topology.owner(tag)
            try:
                return await self.topology.client(node).execute_command(*command)
            except exceptions.AskError as error:  # or MovedError
                node = error.host or node[0], error.port
                elsewhere = self.topology.client(node).pipeline(transaction=False)
                elsewhere.execute_command("ASKING")
                elsewhere.execute_command(*command)
                return (await elsewhere.execute())[1]

    async def memory(self, node: Node | None) -> tuple[int, int]:
        """Return the bytes that count towards a server's cap, and that cap, or 0 if it has none."""
        async with self.attempt():
            info = await self.topology.client(node or await self.topology.owner(0)).info("memory")
        used = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
        return used, info.get("maxmemory", 0) if self._memory_cap is None else self._memory_cap

    async def evicted_keys(self) -> int:
        total = 0
        async with self.attempt():
            for node in await self.topology.primaries():
                total += (await self.topology.client(node).info("stats"))["evicted_keys"]
        return total

    async def close(self) -> None:
        for connection, _ in self._connections.values():
            await connection.disconnect(nowait=True)
        await self.topology.close()


async def _ask(connection: AbstractConnection, *command: str | bytes) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def _check_server(connection: AbstractConnection) -> str:
    """Returns its mode."""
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
    return str(mode)
