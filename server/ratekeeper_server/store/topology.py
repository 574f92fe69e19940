"""Reads a Redis URL, and finds the server that holds a hash tag's keys."""

import asyncio
import re
from contextlib import suppress
from typing import Any, Final
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import Sentinel
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.maint_notifications import MaintNotificationsConfig

from ratekeeper_server.store.keys import TAGS

Node = tuple[str, int]

_ASK_TIMEOUT: Final = 0.3  # for each sentinel or node, since another may answer
_OPTIONS: Final[Any] = {
    "retry": Retry(NoBackoff(), 0),  # the engine tries again, and sooner
    "decode_responses": False,
    "protocol": 2,
    "driver_info": None,
    "maint_notifications_config": MaintNotificationsConfig(enabled=False),
}
_FORMS: Final = (
    "for Redis, use redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH, "
    "redis+sentinel://HOST:PORT,HOST:PORT/NAME or embedded, and percent-encode a password's / ? #"
)


class Topology:
    """Knows from the URL which Redis servers there are, and which owns each tag."""

    def __init__(self, url: str) -> None:
        """Raises ValueError, whose message never repeats the URL: it may hold a password."""
        try:
            parts = urlsplit(
                url.replace(",", "%2C") if url.startswith("unix:") else _first_host(url)
            )
            scheme = parts.scheme.removesuffix("+sentinel")
            hosts = url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]
            places = [urlsplit(f"//{host}") for host in hosts.split(",")]
            usual_port = 6379 if scheme == parts.scheme else 26379
            self._nodes = [
                (each.hostname or "localhost", each.port or usual_port) for each in places
            ]
        except ValueError:
            raise ValueError(_FORMS) from None
        self._name = unquote(parts.path[1:]) if scheme != parts.scheme else None
        if (
            scheme not in ("redis", "rediss", "unix")
            or "@" in parts.path + parts.fragment + parts.query
            or (scheme != "unix" and not all(each.hostname for each in places))
            or self._name == ""
        ):
            raise ValueError(_FORMS)
        query = dict(parse_qsl(parts.query))
        self._sentinel_auth = query.pop("sentinel_auth", "")
        plain = f"{scheme}://{parts.netloc}{'' if self._name else parts.path}?{urlencode(query)}"
        try:
            self._options: dict[str, Any] = parse_url(plain) | _OPTIONS
            self.connection(self._nodes[0])
        except (TypeError, ValueError, exceptions.RedisError) as error:
            raise ValueError(f"the Redis URL has a bad option: {error}") from None
        self.has_sentinels = bool(self._name)
        self.seeds = 1 if self._name else len(self._nodes)
        self._owners: list[Node] = []  # of each tag, once we know this for a cluster
        self._primary: Node | None = None  # that the sentinels last named
        self.database = int(self._options.get("db", 0))
        self._clients: dict[Node, Redis] = {}
        self._sentinels: Sentinel | None = None

    @property
    def is_cluster(self) -> bool:
        return bool(self._owners)

    def _pool(self, node: Node) -> ConnectionPool:
        place: dict[str, Any] = (
            {} if "path" in self._options else {"host": node[0], "port": node[1]}
        )
        return ConnectionPool(**self._options | place)

    def connection(self, node: Node) -> AbstractConnection:
        pool = self._pool(node)
        return pool.connection_class(**pool.connection_kwargs)

    def client(self, node: Node) -> Redis:
        """For everything but decisions."""
        if node not in self._clients:
            self._clients[node] = Redis.from_pool(self._pool(node))
        return self._clients[node]

    async def close(self) -> None:
        sentinels = self._sentinels.sentinels if self._sentinels else []
        await asyncio.gather(*[each.aclose() for each in [*self._clients.values(), *sentinels]])

    def try_another_seed(self) -> None:
        self._nodes.append(self._nodes.pop(0))

    async def primaries(self) -> list[Node]:
        return list(dict.fromkeys(self._owners)) or [await self.primary()]

    async def owner(self, tag: int) -> Node:
        return self._owners[tag] if self._owners else self._primary or await self.primary()

    async def primary(self) -> Node:
        """The only one, or on a cluster some node."""
        if not self._name:
            return self._nodes[0]
        self._sentinels = self._sentinels or self._new_sentinels()
        try:
            primary: Node = await self._sentinels.discover_master(self._name)
        except exceptions.ConnectionError:  # its message would show the sentinels' settings
            raise exceptions.ConnectionError(
                f"no sentinel names a primary for {self._name!r}"
            ) from None
        self._primary = primary
        return primary

    def _new_sentinels(self) -> Sentinel:
        user, colon, password = self._sentinel_auth.partition(":")
        tls = {name: value for name, value in self._options.items() if name.startswith("ssl_")}
        options = {
            **_OPTIONS,
            **({"ssl": True, **tls} if "connection_class" in self._options else {}),
            **({"username": user, "password": password} if colon else {"password": user or None}),
            **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _ASK_TIMEOUT),
        }
        return Sentinel(self._nodes, sentinel_kwargs=options)

    async def owners(self) -> list[Node]:
        """Ask a cluster for the primary of each tag."""
        for host, port in list(self._nodes):
            client = self.client((host, port))
            with suppress(exceptions.ConnectionError, exceptions.TimeoutError, TimeoutError):
                async with asyncio.timeout(_ASK_TIMEOUT):
                    state = await client.execute_command("CLUSTER", "INFO")
                    ranges = await client.execute_command("CLUSTER", "SLOTS")
                spans = []
                for first, last, *servers in ranges:
                    nodes = [((name or b"").decode() or host, at) for name, at, *_ in servers]
                    self._nodes += [node for node in nodes if node not in self._nodes]
                    spans += [(range(first, last + 1), primary) for primary in nodes[:1]]
                slots = map(key_slot, TAGS)
                owners = [primary for slot in slots for span, primary in spans if slot in span]
                # A node that is cut off goes on naming itself.
                if len(owners) == len(TAGS) and b"cluster_state:ok" in state:
                    self._owners = owners
                    return owners
            self.try_another_seed()
        raise exceptions.ConnectionError("no node knows an owner for every slot")


def _first_host(url: str) -> str:
    start, at, rest = url.rpartition("@")
    return start + at + re.sub(r",[^/?]*", "", rest, count=1)
