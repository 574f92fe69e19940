"""Examines Redis, the instances and the accounts. Each finding comes with its fix."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, NamedTuple

from redis import exceptions
from redis.asyncio import Redis

from ratekeeper_server.control.billing_days import BillingDays
from ratekeeper_server.control.fleet import SILENT_AFTER, Fleet
from ratekeeper_server.store import inline_uses, records, script
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import ACCOUNTS, OVERRIDES, RecordStore

SLOW_MS: Final = 2.0
_ALLOWED: Final = "return redis.acl_check_cmd(unpack(ARGV))"
_OURS: Final = "EVALSHA", "HSCAN", "XRANGE", "XREVRANGE"
_POLICY_FIX: Final = "CONFIG SET maxmemory-policy volatile-lru, and the same in redis.conf"


class Finding(NamedTuple):
    """One thing that the doctor has checked, with its fix if it is wrong."""

    check: str
    level: str  # ok, warning or problem
    finding: str
    fix: str = ""


async def examine(
    store: Store, fleet: Fleet, read_days: Callable[[], Awaitable[BillingDays]] | None = None
) -> list[dict[str, str]]:
    """Return all findings. Only a server has the rules that `read_days` needs."""
    findings = await _examine_redis(store, fleet)
    if findings[0].check != "connection":
        findings += _examine_instances(await fleet.instances())
        if read_days:
            findings += await _examine_days(read_days)
    return [each._asdict() for each in findings]


async def _examine_days(read_days: Callable[[], Awaitable[BillingDays]]) -> list[Finding]:
    try:
        days = await read_days()
    except StoreError as error:
        return [_unreachable("accounts", error)]
    fix = "give all the keys that share a counter one day; `account list` shows each key's"
    return [Finding("billing days", "warning", text, fix) for text in days.warnings()]


async def _examine_redis(store: Store, fleet: Fleet) -> list[Finding]:
    findings = []
    try:
        nodes = await store.primaries()
    except StoreError as error:
        return [_unreachable("connection", error)]
    for node in nodes:
        where = f" of {node[0]}:{node[1]}" if len(nodes) > 1 else ""
        client = store.topology.client(node)
        for check in _version, _latency, _memory, _coverage, _acl, _persistence:
            try:
                async with store.attempt():
                    found = await check(client, store, fleet)
            except StoreError as error:
                is_refused = isinstance(error, StoreUnfit)
                findings.append(_unreachable(("ACL" if is_refused else "shard") + where, error))
                break
            findings += [each._replace(check=each.check + where) for each in found]
    return findings


def _unreachable(check: str, error: StoreError) -> Finding:
    fix = "check that Redis is running, and the address, password and TLS options in --redis"
    if "permission" in str(error):
        fix = "give the user the ACL in docs/redis.md"
    elif "needs Redis" in str(error):
        fix = "upgrade Redis"
    return Finding(check, "problem", str(error), fix)


async def _version(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    info = await client.info()
    name = "valkey" if "valkey_version" in info else "redis"
    findings = [Finding("version", "ok", f"{name.title()} {info[f'{name}_version']}")]
    if info["role"] != "master":
        fix = "point --redis at the primary, or at its sentinels"
        findings.append(Finding("role", "problem", "this server is a replica", fix))
    return findings


async def _latency(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    trips: list[float] = []
    while len(trips) < 21 and sum(trips) < 200:
        began = time.perf_counter()
        await client.time()
        trips.append((time.perf_counter() - began) * 1000)
    median = statistics.median(trips)
    text = f"a round trip takes {median:.2f} ms"
    if median > SLOW_MS:
        fix = "run Ratekeeper in Redis's zone, and look at Redis's CPU and SLOWLOG"
        return [Finding("latency", "warning", text, fix)]
    return [Finding("latency", "ok", text)]


async def _memory(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    info = await client.info()
    used, cap, policy = info["used_memory_human"], info["maxmemory"], info["maxmemory_policy"]
    memory = Finding("memory", "ok", f"{used} of {info['maxmemory_human']} in use")
    if not cap:
        text = f"{used} in use, with no cap: a flood of new keys could exhaust the machine"
        memory = Finding(
            "memory", "warning", text, "CONFIG SET maxmemory 1gb, or what it can spare"
        )
    elif info["evicted_keys"] or info["used_memory"] > 0.9 * cap:
        text = f"{memory.finding}; {info['evicted_keys']:,} keys have been evicted"
        memory = Finding("memory", "warning", text, "raise maxmemory, or add shards")

    eviction = Finding("eviction", "ok", policy)
    if policy.startswith("allkeys"):
        text = f"{policy} can evict overrides and accounts"
        eviction = Finding("eviction", "problem", text, _POLICY_FIX)
    elif policy == "noeviction":
        text = "with noeviction, a full Redis fails every decision"
        eviction = Finding("eviction", "warning", text, _POLICY_FIX)
    elif policy not in ("volatile-lru", "volatile-lfu"):
        text = f"{policy} can evict the counter of a caller who is being refused"
        eviction = Finding("eviction", "warning", text, _POLICY_FIX)
    return [memory, eviction]


async def _persistence(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    if client is not await store.client() or (await client.info())["aof_enabled"]:
        return []
    return [
        Finding(
            "persistence",
            "warning",
            f"Redis has no append-only file, so a restart can lose {collection.name}",
            f"turn appendonly on, or keep the output of `ratekeeper {command} export`",
        )
        for collection, command in ((OVERRIDES, "override"), (ACCOUNTS, "account"))
        if await RecordStore(store, collection).has_any()
    ]


async def _coverage(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    setting = "cluster-require-full-coverage"
    with suppress(exceptions.ResponseError):  # hosted services remove CONFIG
        if (
            store.topology.is_cluster
            and await _is_allowed(client, "CONFIG", "GET", setting)
            and (await client.config_get(setting)).get(setting) == "yes"
        ):
            text = "one dead shard would stop all the others"
            return [Finding("coverage", "warning", text, f"CONFIG SET {setting} no")]
    return []


async def _acl(client: Redis, store: Store, fleet: Fleet) -> list[Finding]:
    sources = script.SOURCE.decode() + records.SOURCE + inline_uses.SOURCE
    names = sorted({*re.findall(r"call\('([A-Z]+)'", sources), *_OURS})
    key = store.script.keys.named("doctor")
    missing = [f"+{name.lower()}" for name in names if not await _may(client, name, key)]
    if not await _is_allowed(client, "SCRIPT", "LOAD", ""):
        missing.append("+script|load")
    if store.topology.is_cluster and not await _may(client, "ASKING", key):
        missing.append("+asking")
    if not all([await _may(client, name, fleet.channel) for name in ("PUBLISH", "SUBSCRIBE")]):
        missing += ["+publish", "+subscribe", "&rk1*"]
    if missing:
        fix = f"ACL SETUSER NAME {' '.join(missing)}; docs/redis.md has the whole ACL"
        return [Finding("ACL", "problem", "the user lacks rights that Ratekeeper needs", fix)]
    return [Finding("ACL", "ok", "the user has the rights that Ratekeeper needs")]


async def _is_allowed(client: Redis, *command: object) -> bool:
    return bool(await client.execute_command("EVAL", _ALLOWED, 0, *command))


async def _may(client: Redis, command: str, key: bytes) -> bool:
    """Valkey also checks the number of arguments, so that is found by trying."""
    fewest = 0 if command in ("TIME", "ASKING") else 1
    for count in range(fewest, 6):
        try:
            words = ["", 0] if command == "EVALSHA" else [key] * count
            return await _is_allowed(client, command, *words)
        except exceptions.ResponseError as error:
            if "number of arg" not in str(error):
                raise
    return False


def _examine_instances(instances: list[dict[str, Any]]) -> list[Finding]:
    findings = [
        Finding("traffic", "warning", text, "compare the caller's set-up with the rules")
        for text in sorted({text for each in instances for text in each["notices"]})
    ]
    if len({each["keys"] for each in instances if each["silent_for"] <= SILENT_AFTER}) > 1:
        text = "the instances' secrets differ, so each grants the whole limit"
        findings.append(Finding("secret", "problem", text, "give all the same --secret"))
    by_version = defaultdict(list)
    for each in instances:
        if each["silent_for"] > SILENT_AFTER:
            text = f"{each['name']} has been silent for {each['silent_for']:.0f} s"
            fix = "if it should be running, read its log"
            findings.append(Finding("instances", "warning", text, fix))
        else:
            for version in each["rules_versions"]:
                by_version[version].append(each["name"])
    text = "; ".join(f"{version} on {', '.join(names)}" for version, names in by_version.items())
    if len(by_version) > 1:
        fix = "give each the same files, and look in their logs for a reload that failed"
        return [*findings, Finding("rules", "problem", f"they differ: {text}", fix)]
    if not by_version:
        fix = "start one; if one is running, give the same --redis and --prefix as it has"
        return [*findings, Finding("instances", "warning", "none is reporting", fix)]
    return [*findings, Finding("rules", "ok", text)]
