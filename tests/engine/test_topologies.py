"""Sentinel and Cluster, on real servers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
import redis
from redis.crc import key_slot

from harness.processes import free_port, wait_until
from harness.topologies import local_cluster, local_sentinel
from ratekeeper.v1.limiter_pb2 import Decision
from ratekeeper_server.store.keys import TAGS
from tests.calls import (
    ask,
    at_once,
    check,
    check_many,
    check_request,
    counters_in,
    error_of,
    metric,
    on_lease,
    passes,
    settle,
)

RULES = """
domain: test
limits:
  - {name: bucket, when: {a: "*"}, per: a, rate: 20/y}
  - {name: log, when: {b: "*"}, per: b, rate: 15/y, algorithm: sliding_log}
  - {name: window, when: {c: "*"}, per: c, rate: 25/y, algorithm: sliding_window}
  - {name: fixed, when: {d: "*"}, per: d, rate: 30/y, algorithm: fixed_window, count_denied: true}
  - {name: slots, when: {e: "*"}, per: e, concurrency: 4, cost: 1}
  - {name: ban, when: {f: "*"}, per: f, rate: 18/y, block_for: 1d}
  - {name: trial, when: {g: "*"}, per: g, rate: 5/y, shadow: true}
---
domain: tree
descriptors: [{key: model, quota_mode: true, rate_limit: {unit: year, requests_per_unit: 1}}]
"""


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster")) as urls:
        yield urls


@pytest.fixture
def nodes(shards):
    clients = [redis.Redis.from_url(url) for url in shards]
    for client in clients:
        client.flushall()
    return clients


def test_a_cluster_gives_the_verdicts_of_a_single_redis(serve, shards, nodes):
    seeds = f"redis://127.0.0.1:{free_port()},{shards[1].removeprefix('redis://')}"
    services = serve(RULES), serve(RULES, redis=seeds)
    random, unfinished = Random(0), []
    for _ in range(500):
        attributes = " ".join(
            f"{name}={random.randrange(6)}" for name in random.sample("abcdefg", 3)
        )
        terms = {"cost": random.randint(0, 4), "hold": True, "estimate": random.random() < 0.4}
        pair = [check(service, attributes, **terms) for service in services]
        assert (
            len(
                {
                    (d.allowed, d.reason, d.limit.name, d.limit.remaining, bool(d.lease))
                    for d in pair
                }
            )
            == 1
        )
        unfinished.append(pair)
        if random.random() < 0.7:
            cost, pair = random.randint(0, 4), unfinished.pop(random.randrange(len(unfinished)))
            for service, decision in zip(services, pair, strict=True):
                assert not decision.lease or on_lease(service, "Release", decision.lease)
                assert not decision.receipt or [
                    settle(service, decision.receipt, cost) for _ in "12"
                ] == [True, False]

    assert all(map(counters_in, nodes))
    assert metric(services[1], "redis_evicted_keys_total") == 0


def test_requests_that_span_shards_never_admit_too_much(serve, shards, nodes):
    instances = [serve(RULES, redis=url) for url in shards[:2]]
    checks = [check_request(f"a=1 b=1 c=1 f={n}") for n in range(50)]
    with ThreadPoolExecutor(4) as pool:
        crowd = sum(
            d.allowed for each in pool.map(check_many, instances * 2, [checks] * 4) for d in each
        )
    assert crowd <= 15

    # What was taken for a moment has all come back.
    wait_until(lambda: check(instances[0], "a=1", cost=0).limit.remaining == 20 - crowd)
    wait_until(lambda: check(instances[0], "c=1", cost=0).limit.remaining == 25 - crowd)


def test_quotas_on_different_shards_refuse_only_together(serve, shards, nodes):
    service = serve(RULES, redis=shards[0])
    models = [f"model={n}" for n in range(8)]
    ask(service, *models[1:], domain="tree")

    assert [passes(service, *models, domain="tree") for _ in range(2)] == [True, False]


def test_a_silent_shard_holds_up_only_its_own_keys(serve, shards, nodes):
    service, pid = serve(RULES, redis=shards[0]), nodes[0].info()["process_id"]
    checks = [check_request(f"a={n}") for n in range(300)]
    os.kill(pid, signal.SIGSTOP)
    try:
        assert 150 < sum(each.allowed for each in check_many(service, checks)) < 250
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: all(each.allowed for each in check_many(service, checks[::10])))


def test_a_migration_fails_no_call_and_loses_no_count(serve, stack, tmp_path):
    urls = stack.enter_context(local_cluster(tmp_path))
    source, target, _ = nodes = [redis.Redis.from_url(url, protocol=2) for url in urls]
    service = serve(RULES, redis=urls[0])
    old, new = (each.execute_command("CLUSTER", "MYID") for each in (source, target))
    slots = [key_slot(tag) for tag in TAGS[:4]]

    def spend(callers):
        """Returns what each has left of its tightest limit."""
        checks = [check_request(f"a={n} b={n} c={n} e={n}", hold=True) for n in callers]
        for decision in check_many(service, checks):
            assert decision.allowed and on_lease(service, "Release", decision.lease)
        looks = [check_request(f"b={n}", cost=0) for n in callers]
        looks += [check_request(f"b={n}", limit={"rate": "15/y"}) for n in callers]
        return {each.limit.remaining for each in check_many(service, looks)}

    def move(count):
        for slot in slots:
            if keys := source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, count):
                source.migrate("127.0.0.1", urls[1].rpartition(":")[2], keys, 0, 5000)

    assert spend(range(150)) == {14}
    for slot in slots:
        target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old)
        source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new)
    move(10)
    target.script_flush()
    assert (spend(range(150)), spend(range(150, 300))) == ({13}, {14})
    move(1000)
    assert spend(range(150)) == {12}
    for slot in slots:
        for node in target, source, nodes[2]:
            node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new)
    assert (spend(range(150)), spend(range(150, 300))) == ({11}, {13})


def test_a_refusal_stands_when_another_shard_is_silent(serve, shards, nodes):
    service = serve(RULES, "--redis-timeout", "0.3", redis=shards[0])
    alone = [check_request(f"b={n}", cost=15) for n in range(30)]
    check_many(service, alone)
    pid = nodes[0].info()["process_id"]
    os.kill(pid, signal.SIGSTOP)
    try:
        answered = [n for n, each in enumerate(check_many(service, alone)) if not each.error.code]
        together = [check_request(f"a={n} b={n}") for n in answered]
        assert {each.limit.name for each in check_many(service, together)} == {"log"}
    finally:
        os.kill(pid, signal.SIGCONT)


def test_sentinel_and_its_failover(serve, stack, tmp_path):
    url, servers = stack.enter_context(local_sentinel(tmp_path))
    # These clients retry, since a failover closes every connection.
    primary, replica = (redis.Redis(port=int(each.rpartition(":")[2])) for each in servers)
    service = serve(RULES, redis=url)
    assert check(service, "a=1", cost=5).allowed
    wait_until(lambda: counters_in(replica))

    sentinel = redis.Redis(port=int(url.rpartition(":")[2].split("/")[0]))
    wait_until(
        lambda: (
            not isinstance(
                sentinel.pipeline(False)
                .execute_command("SENTINEL FAILOVER main")
                .execute(False)[0],
                Exception,
            )
        )
    )

    def is_served_by_the_replica():
        before = replica.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)
        return (
            not error_of(check, service, "a=1", cost=0)
            and replica.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0) > before
        )

    wait_until(is_served_by_the_replica)
    assert check(service, "a=1").limit.remaining == 14
    assert primary.ping()


BANS = """
domain: test
limits:
  - {name: user, when: {user: "*"}, per: user, rate: 5/d, block_for: 1d}
  - {name: address, when: {ip: "*"}, per: ip, rate: 5/d, block_for: 1d}
"""


def test_requests_from_a_banned_address_get_no_user_banned(serve, shards, nodes):
    instances = [serve(BANS, redis=url) for url in shards[:2]]
    assert at_once(instances[0], 6, "ip=bad")[-1].reason == Decision.BANNED
    floods = [[check_request(f"user={n} ip=bad")] * 30 for n in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert not any(
            d.allowed for each in pool.map(check_many, instances * 10, floods) for d in each
        )

    looks = [check_request(f"user={n}", cost=0) for n in range(20)]
    wait_until(lambda: {d.limit.remaining for d in check_many(instances[0], looks)} == {5})


def test_a_burst_across_shards_still_earns_its_ban(serve, shards, nodes):
    service = serve(BANS, redis=shards[0])
    burst = [check_request(f"user=kim ip={n}") for n in range(20)]

    assert sum(each.allowed for each in check_many(service, burst)) == 5
    wait_until(lambda: check(service, "user=kim", cost=0).reason == Decision.BANNED)


def test_retries_during_a_shards_outage_earn_no_ban(serve, shards, nodes):
    service = serve(BANS, "--redis-timeout", "0.3", redis=shards[0])
    pid = nodes[0].info()["process_id"]
    os.kill(pid, signal.SIGSTOP)
    try:
        looks = [check_request(f"{name}={n}", cost=0) for name in ("user", "ip") for n in range(30)]
        failed = [bool(each.error.code) for each in check_many(service, looks)]
        user, address = failed.index(False), failed[30:].index(True)
        retries = [at_once(service, 1, f"user={user} ip={address}")[0] for _ in range(9)]
    finally:
        os.kill(pid, signal.SIGCONT)

    # They may have been let in, so they count.
    assert [each.reason for each in retries if not each.error.code] == [Decision.RATE] * 4
    assert check(service, f"user={user}").reason == Decision.RATE


def test_a_prefix_with_braces_puts_every_key_on_one_shard(serve, shards, nodes):
    service = serve(RULES, "--prefix", "{rl}_", redis=shards[0])
    decisions = check_many(service, [check_request(f"a={n % 9} b={n % 9}") for n in range(180)])

    assert sum(each.allowed for each in decisions) == 9 * 15
    assert sorted(len(node.keys("{rl}_rk1{??}[^:]*")) for node in nodes) == [0, 0, 18]
