"""Examines the set-up of each primary. A rented one may hide any field, or refuse a command."""

import re
import statistics
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from redis import exceptions
from redis.asyncio import Redis

from ratekeeper_server.control.findings import ROOM_FIX, Finding, cause_of, failure
from ratekeeper_server.control.memory import Memory
from ratekeeper_server.control.trial import trial_charges
from ratekeeper_server.store import inline_uses, records, script
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import ACCOUNTS, OVERRIDES, RecordStore
from ratekeeper_server.store.topology import Node

SLOW_MS: Final = 2.0
_ALLOWED: Final = "return redis.acl_check_cmd(unpack(ARGV))"
_OURS: Final = "EVALSHA", "HSCAN", "XRANGE", "XREVRANGE"
_POLICY_FIX: Final = "set maxmemory-policy to volatile-lru, in redis.conf or at your provider"


class _Refused(Exception):
    """The server is there, but does not offer a command."""


@dataclass
class _Server:
    """One primary under examination."""

    store: Store
    node: Node
    channel: bytes
    key: bytes = b""  # This key is on the server. Some run no script without one.
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def client(self) -> Redis:
        return self.store.topology.client(self.node)

    async def ask(self, command: Awaitable[Any]) -> Any:
        """Give each command a timeout of its own, so that a distant server is not a dead one."""
        async with self.store.attempt():
            try:
                return await command
            except exceptions.NoPermissionError:
                raise
            except exceptions.ResponseError as error:
                raise _Refused(error) from None

    async def is_allowed(self, *command: object) -> bool:
        asked = self.client.execute_command("EVAL", _ALLOWED, 1, self.key, *command)
        return bool(await self.ask(asked))


async def examine_redis(store: Store, channel: bytes) -> list[Finding]:
    """Return the findings on all primaries, or one on the connection if there is none."""
    try:
        nodes = await store.primaries()
        async with store.attempt():
            keys = {
                await store.topology.owner(tag): store.script.counter_keys(charges)[0]
                for tag, charges in enumerate(trial_charges(store.script))
            }
    except StoreError as error:
        return [failure("connection", error)]
    findings = []
    for node, key in keys.items():
        where = f" of {node[0]}:{node[1]}" if len(nodes) > 1 else ""
        found = await _examine_server(_Server(store, node, channel, key))
        findings += [each._replace(check=each.check + where) for each in found]
    return findings


async def _examine_server(server: _Server) -> list[Finding]:
    findings = []
    for name, check in (
        ("version", _version),
        ("latency", _latency),
        ("memory", _memory),
        ("eviction", _eviction),
        ("coverage", _coverage),
        ("ACL", _acl),
        ("persistence", _persistence),
    ):
        try:
            findings += await check(server)
        except _Refused as error:
            text = f"this could not be checked ({error})"
            findings.append(Finding(name, "warning", text, "compare it with docs/redis.md"))
        except StoreError as error:
            return [*findings, failure("ACL" if isinstance(error, StoreUnfit) else "shard", error)]
    return findings


async def _version(server: _Server) -> list[Finding]:
    server.info = info = await server.ask(server.client.info())
    name = "valkey" if "valkey_version" in info else "redis"
    version = info.get(f"{name}_version", "of a version that it does not tell")
    findings = [Finding("version", "ok", f"{name.title()} {version}")]
    if server.store.topology.has_shards_behind_one_address:
        findings.append(Finding("shards", "ok", "they are behind one address, as one cluster"))
    if info.get("role", "master") != "master":
        fix = cause_of("READONLY").fix
        findings.append(Finding("role", "problem", "this server is a replica", fix))
    return findings


async def _latency(server: _Server) -> list[Finding]:
    trips: list[float] = []
    while len(trips) < 21 and sum(trips) < 200:
        began = time.perf_counter()
        await server.ask(server.client.time())
        trips.append((time.perf_counter() - began) * 1000)
    median = statistics.median(trips)
    text = f"a round trip takes {median:.2f} ms"
    if median > SLOW_MS:
        fix = "run Ratekeeper in Redis's zone, and look at Redis's CPU and SLOWLOG"
        return [Finding("latency", "warning", text, fix)]
    return [Finding("latency", "ok", text)]


async def _memory(server: _Server) -> list[Finding]:
    if "used_memory" not in server.info:
        text = "Redis does not tell its use, so nothing stops a flood of new keys from filling it"
        return [Finding("memory", "warning", text, "watch its memory at your provider")]
    memory = Memory(*await server.store.memory(server.node))
    text, fix = f"{memory} in use", ""
    if not memory.cap:
        text += ", with no known cap, so nothing stops a flood of new keys"
        fix = (
            "set maxmemory to what Redis can spare; if your provider hides it, give --redis-memory"
        )
    elif crowding := memory.crowding():
        text, fix = crowding.finding, crowding.fix
    if evicted := server.info.get("evicted_keys"):
        text += f"; {evicted:,} keys have been evicted since Redis started"
        fix = fix or f"if that number grows, {ROOM_FIX}"
    return [Finding("memory", "warning" if fix else "ok", text, fix)]


async def _eviction(server: _Server) -> list[Finding]:
    policy = str(server.info.get("maxmemory_policy", ""))
    if policy in ("volatile-lru", "volatile-lfu"):
        return [Finding("eviction", "ok", policy)]
    if policy.startswith("allkeys"):
        text = f"{policy} can evict overrides and accounts"
        return [Finding("eviction", "problem", text, _POLICY_FIX)]
    text = f"{policy} can evict the counter of a caller who is being refused"
    if policy == "noeviction":
        text = "with noeviction, a Redis that does fill up leaves every request to `on_failure`"
    elif not policy:
        text = "Redis does not tell its policy"
    return [Finding("eviction", "warning", text, _POLICY_FIX)]


async def _persistence(server: _Server) -> list[Finding]:
    async with server.store.attempt():
        has_records = server.node == await server.store.topology.owner(0)
    if not has_records or server.info.get("aof_enabled"):
        return []
    lack = "has no" if "aof_enabled" in server.info else "tells of no"
    return [
        Finding(
            "persistence",
            "warning",
            f"Redis {lack} append-only file, so a restart can lose {collection.name}",
            f"turn appendonly on, or keep the output of `ratekeeper {command} export`",
        )
        for collection, command in ((OVERRIDES, "override"), (ACCOUNTS, "account"))
        if await RecordStore(server.store, collection).has_any()
    ]


async def _coverage(server: _Server) -> list[Finding]:
    setting = "cluster-require-full-coverage"
    with suppress(_Refused):  # Rented servers have no CONFIG.
        if (
            server.store.topology.is_cluster
            and await server.is_allowed("CONFIG", "GET", setting)
            and (await server.ask(server.client.config_get(setting))).get(setting) == "yes"
        ):
            text = "one dead shard would stop all the others"
            return [Finding("coverage", "warning", text, f"CONFIG SET {setting} no")]
    return []


async def _acl(server: _Server) -> list[Finding]:
    sources = script.SOURCE.decode() + records.SOURCE + inline_uses.SOURCE
    names = sorted({*re.findall(r"call\('([A-Z]+)'", sources), *_OURS})
    missing = [f"+{name.lower()}" for name in names if not await _may(server, name, server.key)]
    if not await server.is_allowed("SCRIPT", "LOAD", ""):
        missing.append("+script|load")
    if server.store.topology.is_cluster and not await _may(server, "ASKING", server.key):
        missing.append("+asking")
    if not all([await _may(server, name, server.channel) for name in ("PUBLISH", "SUBSCRIBE")]):
        missing += ["+publish", "+subscribe", "&rk1*"]
    if missing:
        fix = f"ACL SETUSER NAME {' '.join(missing)}; docs/redis.md has the whole ACL"
        return [Finding("ACL", "problem", "the user lacks rights that Ratekeeper needs", fix)]
    return [Finding("ACL", "ok", "the user has the rights that Ratekeeper needs")]


async def _may(server: _Server, command: str, key: bytes) -> bool:
    """Valkey also checks the number of arguments, so that is found by trying."""
    fewest = 0 if command in ("TIME", "ASKING") else 1
    for count in range(fewest, 6):
        try:
            words = ["", 0] if command == "EVALSHA" else [key] * count
            return await server.is_allowed(command, *words)
        except _Refused as error:
            if "number of arg" not in str(error):
                raise
    return False
