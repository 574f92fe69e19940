"""Opens connections to Redis, and replaces them when they no longer lead to the primary."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, Final, cast

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from ratekeeper_server.store.handshake import (
    WrongSetUp,
    check_server,
    empty_call,
    has_shards,
    load_script,
)
from ratekeeper_server.store.keys import TAGS
from ratekeeper_server.store.link import Link, Reply, StoreError, is_cross_slot
from ratekeeper_server.store.script import Script
from ratekeeper_server.store.topology import Topology
from ratekeeper_server.store.url import Node, RedisUrl

MOVE_CHECK_PAUSE: Final = 0.5
_TIMEOUTS_IN_ALL: Final = 10  # Each step of an attempt gets the timeout, and all get this many.
# After these, the command has not run, and a new connection may fare better.
_STALE: Final = exceptions.ReadOnlyError, exceptions.AuthenticationError


class StoreUnfit(StoreError):
    """Waiting will not help: the set-up is wrong."""


class IsCluster(StoreUnfit):
    """The server has shards, so calls must be sent by hash tag, to these owners."""

    def __init__(self, owners: list[Node]) -> None:
        super().__init__("this server has shards")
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
            self._url = RedisUrl(url, timeout)
        except ValueError as error:
            raise StoreUnfit(error) from None
        self.topology = Topology(self._url, script.keys.slots)
        self._across_tags = empty_call(script, len(TAGS))
        self._within_tag = empty_call(script, 1)
        self._connections: dict[Node, tuple[AbstractConnection, float]] = {}
        self._unreached: set[Node] = set()  # The last try to make a link to these has failed.
        self._following: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.

    @asynccontextmanager
    async def _bounded(self) -> AsyncIterator[None]:
        """Bound the time, and turn whatever goes wrong into a StoreError."""
        try:
            async with asyncio.timeout(self.timeout * _TIMEOUTS_IN_ALL):
                yield
        except TimeoutError, exceptions.TimeoutError:
            raise StoreError(f"no answer within {self.timeout:g} s") from None
        except WrongSetUp as error:
            raise StoreUnfit(error) from None
        except (exceptions.AuthenticationError, exceptions.NoPermissionError) as error:
            source = f" from {self._url.auth_file}" if self._url.auth_file else ""
            raise StoreUnfit(f"Redis refused our credentials{source}: {error}") from None
        except exceptions.AskError, exceptions.TryAgainError:
            raise StoreError("its keys are moving to another shard; try again") from None
        except (exceptions.RedisError, OSError) as error:
            raise StoreError(str(error)) from None

    @asynccontextmanager
    async def attempt(self, node: Node | None = None) -> AsyncIterator[None]:
        """Guard a use of pooled connections, to this node or to any. Raises only StoreError."""
        async with self._bounded():
            try:
                yield
            except _STALE:
                await self.topology.drop_connections(node)
                raise

    async def connect(self, on_replies: Callable[[list[Reply]], None]) -> Link:
        """Open a new connection to the primary, and see the script run on it. Raises IsCluster."""
        async with self._bounded():
            node = await self.topology.primary()
        async with self._linking(node) as connection:
            if not await self._is_sharded(connection):
                return await self._link(node, connection, 0, on_replies)
            await connection.disconnect(nowait=True)
            owners = await self.topology.owners()
        raise IsCluster(owners)

    async def connect_to_shard(
        self, node: Node, tag: int, on_replies: Callable[[list[Reply]], None]
    ) -> Link:
        async with self._linking(node) as connection:
            await check_server(connection)
            return await self._link(node, connection, tag, on_replies)

    async def primaries(self) -> list[Node]:
        """Find out the topology afresh, and check that the server will do."""
        for _ in range(self.topology.seeds - 1):
            with suppress(StoreError):
                return await self._primaries()
            self.topology.try_another_seed()
        return await self._primaries()

    async def _primaries(self) -> list[Node]:
        async with self._bounded():
            connection = self.topology.connection(await self.topology.primary())
            try:
                await connection.connect()
                if await self._is_sharded(connection):
                    await self.topology.owners()
            finally:
                await connection.disconnect(nowait=True)
            return await self.topology.primaries()

    async def owners(self) -> list[Node]:
        async with self._bounded():
            return await self.topology.owners()

    async def _is_sharded(self, connection: AbstractConnection) -> bool:
        if await check_server(connection) == "cluster":
            return True
        if await has_shards(connection, self._across_tags):
            self.topology.has_shards_behind_one_address = True
        return self.topology.has_shards_behind_one_address

    @asynccontextmanager
    async def _linking(self, node: Node) -> AsyncIterator[AbstractConnection]:
        """Give an open connection that is to become a link, and note it if that fails."""
        connection, made_at = self._connections.get(node, (None, 0.0))
        try:
            async with self._bounded():
                if connection:
                    await connection.disconnect(nowait=True)
                # A new one reads the certificates again, which stalls every call for a moment.
                if not connection or monotonic() > made_at + 10:
                    connection = self.topology.connection(node)
                    self._connections[node] = connection, monotonic()
                await connection.connect()
                yield connection
        except StoreError:
            self._unreached.add(node)
            if not (self.topology.is_cluster or self.topology.has_sentinels):
                self.topology.try_another_seed()
            raise

    async def _link(
        self,
        node: Node,
        connection: AbstractConnection,
        tag: int,
        on_replies: Callable[[list[Reply]], None],
    ) -> Link:
        await load_script(connection, self.script.probe(tag))
        if node in self._unreached:  # Meanwhile the pool may have connected to a demoted server.
            self._unreached.remove(node)
            await self.topology.drop_connections(node)
        writer = cast(asyncio.StreamWriter, connection._writer)
        if writer.is_closing():
            raise StoreError("the connection was closed")
        link = Link(cast(asyncio.Transport, writer.transport), on_replies)
        following = asyncio.create_task(self._follow(node, link))
        self._following.add(following)
        following.add_done_callback(self._following.discard)
        return link

    async def _follow(self, node: Node, link: Link) -> None:
        """Retire the link when its server changes, which an idle worker would not learn from it."""
        is_watched = not (self.topology.is_cluster or self._url.is_unix)
        while True:
            await asyncio.wait([link.ended], timeout=MOVE_CHECK_PAUSE if is_watched else None)
            if link.ended.done():
                return await self.topology.drop_connections(node)
            with suppress(StoreError):
                async with self._bounded():
                    await self._check_link(node, link)

    async def _check_link(self, node: Node, link: Link) -> None:
        topology = self.topology
        if topology.has_sentinels:
            # A primary that was replaced may not know it, and go on taking writes.
            if await topology.primary() != node:
                link.end(StoreError("another server has taken over"))
            return
        call = self._within_tag if topology.has_shards_behind_one_address else self._across_tags
        try:
            await topology.client(node).execute_command(*call)
        except exceptions.ResponseError as error:
            text = f"{error.status_code} {error}"
            if isinstance(error, exceptions.ReadOnlyError) or is_cross_slot(text):
                link.retire(StoreError(text))

    async def client(self) -> Redis:
        """Return the client for Pub/Sub. Use it within `attempt`."""
        return self.topology.client(await self.topology.owner(0))

    async def call(self, tag: int, *command: bytes | str | int) -> Any:
        """Send a command on a tag's keys that is no decision. Raises StoreError."""
        async with self._bounded():
            node = await self.topology.owner(tag)
            try:
                return await self._call(node, command)
            except _STALE:
                await self.topology.drop_connections(node)
                return await self._call(node, command)

    async def _call(self, node: Node, command: tuple[bytes | str | int, ...]) -> Any:
        try:
            return await self.topology.client(node).execute_command(*command)
        except exceptions.AskError as error:  # MovedError is one too.
            node = error.host or node[0], error.port
            elsewhere = self.topology.client(node).pipeline(transaction=False)
            elsewhere.execute_command("ASKING")
            elsewhere.execute_command(*command)
            return (await elsewhere.execute())[1]

    async def _numbers(self, node: Node | None, section: str) -> dict[str, int]:
        """Return the whole numbers in a section of INFO. A provider may hide or blank any."""
        async with self.attempt(node):
            info = await self.topology.client(node or await self.topology.owner(0)).info(section)
        return {name: value for name, value in info.items() if isinstance(value, int)}

    async def memory(self, node: Node | None) -> tuple[int, int]:
        """Return the bytes that count towards a server's cap, and that cap, or 0 if it has none."""
        info = await self._numbers(node, "memory")
        used = max(info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0), 0)
        return used, info.get("maxmemory", 0) if self._memory_cap is None else self._memory_cap

    async def evicted_keys(self) -> int | None:
        """Return how many keys all primaries have evicted, or None if one does not say."""
        async with self._bounded():
            nodes = await self.topology.primaries()
        stats = await asyncio.gather(*[self._numbers(node, "stats") for node in nodes])
        counts = [each["evicted_keys"] for each in stats if "evicted_keys" in each]
        return sum(counts) if len(counts) == len(nodes) else None

    async def close(self) -> None:
        for following in self._following:
            following.cancel()
        for connection, _ in self._connections.values():
            await connection.disconnect(nowait=True)
        await self.topology.close()
