"""Finds the server that holds a hash tag's keys, and keeps a pool of connections to each."""

import asyncio
from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from ratekeeper_server.store.first_answer import first_answer
from ratekeeper_server.store.handshake import WrongSetUp
from ratekeeper_server.store.keys import TAGS
from ratekeeper_server.store.pooled import PooledClient
from ratekeeper_server.store.url import Node as Node
from ratekeeper_server.store.url import RedisUrl


class Topology:
    """Knows from the URL which Redis servers there are, and which owns each tag."""

    def __init__(self, url: RedisUrl, slots: Sequence[int]) -> None:
        """`slots` has the cluster slot of each hash tag."""
        self._slots = slots
        self._url, self._nodes = url, list(url.nodes)
        self.database = url.database
        self.has_sentinels = bool(url.sentinel_name)
        self.seeds = 1 if self.has_sentinels else len(self._nodes)
        # Such a server says that it stands alone, but a script's keys must share a hash tag.
        self.has_shards_behind_one_address = False
        self._owners: list[Node] = []  # Once we know it for a cluster, this has each tag's owner.
        self._primary: Node | None = None  # The sentinels named this one last.
        self._clients: dict[Node, PooledClient] = {}
        self._sentinels = {
            node: Redis.from_pool(url.pool(node, is_sentinel=True))
            for node in self._nodes
            if self.has_sentinels
        }

    @property
    def is_cluster(self) -> bool:
        """Whether this is Redis Cluster, whose shards each have an address."""
        return bool(self._owners)

    def connection(self, node: Node) -> AbstractConnection:
        """Return a connection that is not yet open, and belongs to no pool."""
        connection: AbstractConnection = self.client(node).connection_pool.make_connection()
        return connection

    def client(self, node: Node) -> Redis:
        """Return the client for everything but decisions."""
        if node not in self._clients:
            self._clients[node] = PooledClient(self._url.pool(node))
        return self._clients[node]

    async def drop_connections(self, node: Node | None = None) -> None:
        """Close the pooled connections to one node or all, since its name may lead elsewhere."""
        for place, client in list(self._clients.items()):
            if node in (None, place):
                await client.drop_connections()

    async def close(self) -> None:
        clients = [*self._clients.values(), *self._sentinels.values()]
        await asyncio.gather(*[each.aclose() for each in clients], return_exceptions=True)

    def try_another_seed(self) -> None:
        self._nodes.append(self._nodes.pop(0))

    async def primaries(self) -> list[Node]:
        return list(dict.fromkeys(self._owners)) or [await self.primary()]

    async def owner(self, tag: int) -> Node:
        return self._owners[tag] if self._owners else self._primary or await self.primary()

    async def primary(self) -> Node:
        """Return the only primary, or on a cluster some node."""
        if not self.has_sentinels:
            return self._nodes[0]
        if not (primary := await first_answer(self._nodes, self._ask_sentinel)):
            name = self._url.sentinel_name
            raise exceptions.ConnectionError(f"no sentinel names a primary for {name!r}")
        self._primary = primary
        return primary

    async def _ask_sentinel(self, node: Node) -> Node | None:
        try:
            states: Any = await self._sentinels[node].sentinel_masters()
        except exceptions.AuthenticationError as error:
            raise WrongSetUp(f"a sentinel refused our credentials: {error}") from None
        state = states.get(self._url.sentinel_name)
        is_up = state and state["is_master"] and not (state["is_sdown"] or state["is_odown"])
        return (state["ip"], state["port"]) if is_up else None

    async def owners(self) -> list[Node]:
        """Find out afresh which server takes the calls for each tag."""
        if self.has_shards_behind_one_address:
            return [await self.primary()] * len(TAGS)
        if not (owners := await first_answer(self._nodes, self._ask_for_owners)):
            raise exceptions.ConnectionError("no node knows an owner for every slot")
        self._owners = owners
        return owners

    async def _ask_for_owners(self, node: Node) -> list[Node] | None:
        state = await self.client(node).execute_command("CLUSTER", "INFO")
        spans = []
        for first, last, *servers in await self.client(node).execute_command("CLUSTER", "SLOTS"):
            nodes = [((name or b"").decode() or node[0], at) for name, at, *_ in servers]
            self._nodes += [each for each in nodes if each not in self._nodes]
            spans += [(range(first, last + 1), primary) for primary in nodes[:1]]
        owners = [primary for slot in self._slots for span, primary in spans if slot in span]
        # A node that is cut off goes on naming itself.
        return owners if len(owners) == len(TAGS) and b"cluster_state:ok" in state else None
