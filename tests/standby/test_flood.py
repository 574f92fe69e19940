"""A flood of new keys into a small Redis costs no other caller its count."""

import re

import pytest
import redis

from harness.processes import wait_until
from harness.servers import local_redis
from harness.topologies import local_cluster
from ratekeeper.v1 import limiter_pb2 as pb
from tests.admin import run
from tests.calls import api, check, check_many, check_request, metric, on_lease, settle, used
from tests.standby.outages import passed, wait_for_company

RULES = """
domain: test
limits:
  - {name: daily, when: {ip: "*"}, per: ip, rate: 3/d, refund_on: 5xx}
  - {name: monthly, when: {org: "*"}, per: org, rate: 100/month, algorithm: fixed_window}
  - {name: banning, when: {guest: "*"}, per: guest, rate: 1/100ms, block_for: 1h}
  - {name: slots, when: {job: "*"}, per: job, concurrency: 1, lease: 1h}
"""
FLOOD = 60_000


@pytest.fixture(params=["single", "cluster"])
def nodes(request, tmp_path, stack):
    """Gives the URL, and clients of servers that have room for about 25,000 keys in all."""
    is_cluster = request.param == "cluster"
    started = stack.enter_context((local_cluster if is_cluster else local_redis)(tmp_path / "r"))
    urls = started if is_cluster else [started]
    clients = [stack.enter_context(redis.Redis.from_url(url)) for url in urls]
    for client in clients:
        client.config_set("maxmemory", 7 << 20 if is_cluster else 8 << 20)
        client.config_set("maxmemory-policy", "volatile-lru")
    return urls[0], clients


def flood(service, first, count):
    for start in range(first, first + count, 1000):
        checks = [check_request(f"ip={n}") for n in range(start, start + 1000)]
        assert all(each.allowed for each in check_many(service, checks))


def test_a_flood_evicts_nothing_and_its_new_callers_are_still_limited(serve, nodes):
    url, clients = nodes
    service = serve(RULES, redis=url)
    assert (passed(service, 7, "org=acme"), passed(service, 2, "ip=known")) == (7, 2)
    assert passed(service, 2, "guest=kim") == 1
    lease = check(service, "job=a", hold=True).lease
    flood(service, 0, FLOOD * (2 if len(clients) > 1 else 1))

    assert [each.info()["evicted_keys"] for each in clients] == [0] * len(clients)
    assert metric(service, "closed_limits") == 1 and metric(service, "overflowed_total") > 0
    assert check(service, "guest=kim").reason == pb.Decision.BANNED
    assert on_lease(service, "Renew", lease) and used(service, "org=acme") == [7]
    known, other = check(service, "ip=known"), check(service, "org=new")
    assert known.allowed and known.limit.remaining == 0 and not (known.degraded or other.degraded)

    # The standby refuses the fourth, which then takes nothing from the limit in Redis.
    decisions = [check(service, "ip=new org=acme") for _ in "1234"]
    assert [(each.allowed, each.degraded) for each in decisions] == [(True, True)] * 3 + [
        (False, True)
    ]
    wait_until(lambda: used(service, "org=acme") == [10])
    api(
        service,
        "Report",
        pb.ReportRequest(ticket=decisions[0].ticket, status=500),
        pb.ReportResponse,
    )
    assert passed(service, 3, "ip=new") == 1
    assert settle(service, check(service, "ip=newer", estimate=True).receipt, 3)
    assert passed(service, 1, "ip=newer") == 0

    later = serve(RULES, redis=url)
    wait_until(lambda: metric(later, "closed_limits") == 1)
    wait_for_company(service, later)
    assert used(later, "ip=unseen") == [0]
    assert re.search("1 of 1 .*degraded", run(later, "inspect test ip=unseen").stdout)
    run(later, "reset test ip=new", check=True)
    wait_until(lambda: check(service, "ip=new", cost=0).limit.remaining)
    assert passed(service, 1, "ip=new") == 1
    for client in clients:
        client.config_set("maxmemory", "256mb")
    wait_until(lambda: metric(service, "closed_limits") == metric(later, "closed_limits") == 0)
    assert not check(service, "ip=newest").degraded


def test_a_stated_cap_stands_in_for_one_that_redis_does_not_tell(serve, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    service = serve(RULES, "--redis-memory", "4", redis=url)
    flood(service, 0, 30_000)

    with redis.Redis.from_url(url) as client:
        assert client.info()["used_memory"] < 4 << 20
