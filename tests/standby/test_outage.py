"""`on_failure: local`: what an outage admits, and what Redis learns of it afterwards."""

import os
import time
from collections import Counter

import grpc
import httpx
import psutil
import pytest

from bench.load import Shape, drive
from harness.processes import free_port, has_stopped, wait_until
from harness.servers import local_redis
from harness.topologies import local_cluster
from ratekeeper import Client, Limit
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper.v1.envoy_pb2 import RateLimitResponse
from tests.admin import run
from tests.calls import (
    METHOD,
    OK,
    OVER,
    api,
    ask,
    at_once,
    check,
    check_many,
    check_request,
    error_of,
    metric,
    on_lease,
    request,
    settle,
    used,
)
from tests.standby.outages import frozen, passed, refusing_writes, wait_for_company

ALGORITHMS = "token_bucket", "fixed_window", "sliding_log", "sliding_window"
RULES = """
domain: test
on_failure: local
accounts: {by: key}
access: [{deny: 192.0.2.66}]
limits:
  - {name: one, when: {one: "*"}, per: one, rate: 1/d}
  - {name: second, when: {second: "*"}, per: second, rate: 4/s, algorithm: sliding_log}
  - {name: slots, when: {slots: "*"}, per: slots, concurrency: 4}
  - {name: queue, when: {queue: "*"}, rate: 1/h, algorithm: leaky_bucket, burst: 3}
  - {name: banning, when: {banning: "*"}, per: banning, rate: 4/100ms, block_for: 1h}
  - {name: misses, when: {misses: "*"}, per: misses, rate: 2/d, count_on: 404}
  - {name: login, when: {login: "*"}, per: login, rate: 2/d, reset_on: 2xx}
  - {name: open, when: {open: "*"}, rate: 1/d, on_failure: allow}
  - {name: unsure, when: {unsure: "*"}, rate: 9/d, on_failure: error}
  - {name: shut, when: {shut: "*"}, rate: 9/d, on_failure: deny}
  - name: monthly
    when: {org: "*"}
    per: org
    rate: 6/month
    algorithm: fixed_window
    cases: [{when: {plan: pro}, rate: 20/month}]
""" + "".join(
    f'  - {{name: {each}, when: {{{each}: "*"}}, per: {each}, rate: 10/y, algorithm: {each}}}\n'
    for each in ALGORITHMS
)


@pytest.fixture
def url(tmp_path, stack):
    return stack.enter_context(local_redis(tmp_path / "redis"))


@pytest.fixture
def service(serve, url):
    return serve(RULES, redis=url)


@pytest.fixture
def pair(serve, url):
    services = serve(RULES, redis=url), serve(RULES, "--workers", "2", redis=url)
    wait_for_company(*services)
    time.sleep(1.1)  # Each worker hears of the others for itself, within one more report.
    return services


def on_new_connections(service, count, attributes):
    """Return how many pass, when the connections are spread over an instance's workers."""
    body = {
        "domain": "test",
        "attributes": [{"name": n, "value": v} for n, v in attributes.items()],
    }
    address = f"{service.http}/ratekeeper.v1.Limiter/Check"
    with httpx.Client(headers={"connection": "close"}) as client:
        return sum(client.post(address, json=body).json()["allowed"] for _ in range(count))


def test_each_instance_grants_its_share_and_redis_learns_of_it_once(pair, url):
    assert [passed(pair[0], 3, f"{each}=kim") for each in ALGORITHMS] == [3] * 4
    with refusing_writes(url, *pair):
        for name in ALGORITHMS:
            assert [on_new_connections(each, 12, {name: "kim"}) for each in pair] == [5, 5]
        assert [on_new_connections(each, 5, {"one": "kim"}) for each in pair] == [1, 1]
        assert passed(pair[0], 2, "org=acme") == 2

    callers = [*(f"{each}=kim" for each in ALGORITHMS), "org=acme"]
    wait_until(lambda: [used(pair[0], each) for each in callers] == [[13]] * 4 + [[2]])
    with refusing_writes(url, *pair):
        assert passed(pair[0], 5, "org=acme") == 1  # A window's share is granted only once.
    wait_until(lambda: used(pair[0], "org=acme") == [3])
    assert [used(pair[0], each) for each in callers] == [[13]] * 4 + [[3]]


def test_use_whose_window_has_passed_is_not_added(service, url):
    with refusing_writes(url, service):
        assert passed(service, 9, "second=kim org=acme") == 4
        time.sleep(1.1)

    wait_until(lambda: used(service, "second=kim org=acme") == [0, 4])


def test_a_refusal_stands_in_every_worker_but_not_for_a_larger_plan(serve, url):
    service = serve(RULES, "--workers", "2", redis=url)
    assert (passed(service, 7, "org=acme"), passed(service, 5, "banning=kim")) == (6, 4)
    time.sleep(0.1)  # Only the ban is left of that limit.
    with refusing_writes(url, service):
        assert on_new_connections(service, 8, {"org": "acme"}) == 0
    wait_until(lambda: not check(service, "org=acme").degraded)
    with frozen(url):
        spent, banned = check(service, "org=acme"), check(service, "banning=kim")
        assert (spent.reason, banned.reason) == (pb.Decision.RATE, pb.Decision.BANNED)
        assert spent.degraded and 3_500_000 < banned.retry_after_ms <= 3_600_000
        assert on_new_connections(service, 8, {"org": "acme"}) == 0
        assert passed(service, 1, "org=acme plan=pro") == 1


def test_a_reset_ends_a_refusal_that_another_instance_remembers(pair, url):
    assert passed(pair[1], 7, "org=acme") == 6
    run(pair[0], "reset test org=acme", check=True)
    with refusing_writes(url, *pair):
        wait_until(lambda: check(pair[1], "org=acme", cost=0).limit.remaining)
        assert on_new_connections(pair[1], 3, {"org": "acme"}) == 3


def test_the_standby_bans_nobody_for_going_over_a_share(service, url):
    with refusing_writes(url, service):
        assert passed(service, 9, "banning=kim") == 4
        assert check(service, "banning=kim").reason != pb.Decision.BANNED
        wait_until(lambda: check(service, "banning=kim", cost=0).limit.remaining)
        assert check(service, "banning=kim").allowed

    wait_until(lambda: check(service, "banning=kim", cost=0).limit.remaining == 4)
    assert check(service, "banning=kim").allowed


def test_overrides_accounts_and_the_access_list_go_on_working(service, url):
    run(service, "account set test key=k1 org=acme plan=pro", check=True)
    for terms in "one=kim --rate 3/d", "one=lee --block --for 1h", "one=max --exempt":
        run(service, f"override set test {terms}", check=True)
    with refusing_writes(url, service):
        callers = "key=k1", "one=kim", "one=lee", "one=max", "client_ip=192.0.2.66"
        assert [passed(service, 30, each) for each in callers] == [20, 3, 0, 30, 0]
        blocked = check(service, "one=lee org=acme")
        assert (blocked.reason, blocked.response.status) == (pb.Decision.BANNED, 429)
        assert blocked.degraded and blocked.retry_after_ms > 3_500_000

    wait_until(lambda: (used(service, "key=k1"), used(service, "one=kim")) == ([20], [3]))


def test_other_policies_still_apply_to_what_the_standby_allows(service, url):
    with refusing_writes(url, service):
        assert passed(service, 3, "one=a open=1") == 1
        assert passed(service, 3, "one=b shut=1") == 0
        assert error_of(check, service, "one=c unsure=1").code() == grpc.StatusCode.UNAVAILABLE
        assert check(service, "one=c unsure=1").reason == pb.Decision.RATE


def test_every_interface_marks_a_local_answer(service, url):
    with refusing_writes(url, service):
        replies = [ask(service, "one=a") for _ in "12"]
        decisions = at_once(service, 2, "one=b")

    assert [each.overall_code for each in replies] == [OK, OVER]
    for reply in replies:
        headers = {each.key.lower() for each in reply.response_headers_to_add}
        assert (
            reply.dynamic_metadata["degraded"] and {"ratekeeper-degraded", "ratelimit"} <= headers
        )
    assert [(each.allowed, each.degraded) for each in decisions] == [(True, True), (False, True)]
    assert metric(service, "local_total") == metric(service, "degraded_total") == 4
    assert not check(service, "one=c").degraded


def test_a_strict_client_refuses_degraded_answers_and_is_charged_nothing(service, url):
    with Client(service.grpc, domain="test", on_failure="closed", timeout=9) as client:
        with refusing_writes(url, service):
            refusals = [client.check({name: 1}, on_failure="strict") for name in ("one", "open")]
            allowed = client.check({"one": 1})
            inline = [client.check({}, limit=Limit("1/d", on_failure="local")) for _ in "12"]

        assert [(bool(each), each.degraded) for each in refusals] == [(False, True)] * 2
        assert allowed and allowed.degraded and list(map(bool, inline)) == [True, False]
        assert not client.check({"one": 2}, on_failure="strict").degraded


def test_a_cost_above_the_share_may_be_tried_again(pair, url):
    with refusing_writes(url, *pair):
        above_share, above_limit = (check(pair[0], "token_bucket=a", cost=n) for n in (6, 11))

    assert (above_share.reason, above_share.retry_after_ms) == (pb.Decision.RATE, 1000)
    assert above_limit.reason == pb.Decision.NEVER_FITS


def test_slots_are_freed_through_any_instance_and_queues_keep_their_order(pair, url):
    with refusing_writes(url, *pair):
        leases = [
            [each.lease for each in at_once(one, 3, "slots=a", hold=True) if each.allowed]
            for one in pair
        ]
        assert list(map(len, leases)) == [2, 2]
        assert on_lease(pair[1], "Renew", leases[0][0])
        assert on_lease(pair[0], "Release", leases[0][1]) and on_lease(
            pair[0], "Release", leases[1][0]
        )
        assert passed(pair[0], 3, "slots=a", hold=True) == 2
        delays = [
            round(each.delay_ms / 3.6e6) for each in at_once(pair[0], 3, "queue=1") if each.allowed
        ]
        assert delays == [0, 2]

    assert used(pair[0], "slots=a") == [0]


def test_reports_count_on_the_standby_and_later_in_redis(service, url):
    def report(attributes, status):
        decision = check(service, attributes)
        asked = pb.ReportRequest(ticket=decision.ticket, status=status)
        for _ in "12" if decision.allowed else "":
            error_of(api, service, "Report", asked, pb.ReportResponse)
        return decision.allowed

    with refusing_writes(url, service):
        assert [report("misses=a", 404) for _ in "123"] == [True, True, False]
        assert all(report("login=a", 200) for _ in "1234")
        assert check(service, "org=acme").allowed

    wait_until(lambda: used(service, "misses=a org=acme") == [2, 1])
    assert used(service, "login=a") == [0]


def test_a_settlement_that_is_repeated_in_an_outage_spends_no_share(service, url):
    receipt = check(service, "org=acme", estimate=True).receipt
    with refusing_writes(url, service):
        assert all(error_of(settle, service, receipt, 3) for _ in "123")
        assert passed(service, 9, "org=acme") == 6


def test_a_flood_in_an_outage_passes_no_spent_share(service, url):
    with refusing_writes(url, service):
        calls = [request("one=a").SerializeToString()] * 60_000
        replies = drive(service.grpc_port, METHOD, Shape("", 12, 4000), calls).replies

    codes = Counter(RateLimitResponse.FromString(each or b"").overall_code for each in replies)
    assert codes == {OK: 1, OVER: 59_999}


def test_an_instance_that_starts_in_an_outage_is_ready_and_answers_by_policy(
    serve, stack, tmp_path, write
):
    port = free_port()
    service = serve(RULES, redis=f"redis://127.0.0.1:{port}")

    assert httpx.get(f"{service.http}/healthcheck").status_code == 200
    rules = "domain: test\non_failure: local\nlimits: [{name: all, per: user, rate: 5/month}]"
    plain = serve(write(rules, "plain.yaml"), redis=f"redis://127.0.0.1:{port}")
    assert passed(plain, 9, "user=kim") == 5
    # Without the accounts, every customer would be taken for one unknown caller.
    assert passed(service, 9, "org=acme") == 9
    stack.enter_context(local_redis(tmp_path / "late", port=port))
    wait_until(lambda: metric(plain, "redis_up") and used(plain, "user=kim") == [5])


def test_a_silent_redis_leaves_the_standby_time_to_answer(serve, url):
    service = serve(RULES, "--redis-timeout", "60", redis=url)
    with frozen(url):
        replies = [ask(service, "one=a", timeout=2) for _ in "12"]

    assert [each.overall_code for each in replies] == [OK, OVER]


def test_use_that_is_sent_to_a_silent_redis_is_not_taken_from_the_share_again(serve, url):
    service = serve(RULES, "--redis-timeout", "3", redis=url)
    with frozen(url):
        # The ledger sends this use while Redis still looks well, and the breaker then drops it.
        assert ask(service, "sliding_log=a", timeout=1).overall_code == OK
        wait_until(lambda: not metric(service, "redis_up"))

        assert passed(service, 12, "sliding_log=a") == 9


def test_on_a_cluster_only_the_dead_shards_keys_are_judged_locally(serve, stack, tmp_path):
    urls = stack.enter_context(local_cluster(tmp_path))
    service = serve(RULES, "--redis-timeout", "0.3", redis=urls[0])
    callers = range(24)
    with refusing_writes(urls[1], service):
        looks = check_many(service, [check_request(f"one={n}", cost=0) for n in callers])
        alive = next(n for n in callers if not looks[n].degraded)
        dead = next(n for n in callers if looks[n].degraded)
        looks = check_many(service, [check_request(f"org={n}", cost=0) for n in callers])
        orgs = [next(n for n in callers if looks[n].degraded == each) for each in (False, True)]

        # The standby refuses the second request, and the live shard gets its cost back.
        assert [check(service, f"one={dead} org={orgs[0]}").allowed for _ in "12"] == [True, False]
        # The live shard refuses the second request, and the standby gets its cost back.
        assert [check(service, f"one={alive} org={orgs[1]}").allowed for _ in "12"] == [True, False]
        wait_until(lambda: check(service, f"org={orgs[1]}", cost=0).limit.remaining == 5)
        assert passed(service, 1, f"org={orgs[1]}", cost=5) == 1

    wait_until(lambda: [used(service, f"org={n}") for n in orgs] == [[1], [6]])
    assert [used(service, f"one={n}") for n in (alive, dead)] == [[1], [1]]


def standby_of(service):
    children = psutil.Process(service.process.pid).children(recursive=True)
    return next(each for each in children if each.name().endswith("-server"))


def test_a_killed_standby_is_replaced_and_stops_with_its_instance(service, url):
    standby_of(service).kill()
    with refusing_writes(url, service):
        wait_until(lambda: not error_of(check, service, "one=a"))
        assert passed(service, 3, "one=b") == 1
    standby = standby_of(service)
    service.process.kill()

    wait_until(lambda: has_stopped(standby))


@pytest.mark.parametrize("policy", ["local", "error"])
def test_the_start_says_if_there_can_be_no_standby(serve, tmp_path, policy):
    broken = tmp_path / "bin" / "valkey-server"
    broken.parent.mkdir()
    broken.write_text('#!/bin/sh\necho "v=9 is out of order"; exit 1\n')
    broken.chmod(0o755)
    rules = f"domain: test\nlimits: [{{name: all, rate: 1/d, on_failure: {policy}}}]"
    env = {"PATH": f"{broken.parent}:{os.environ['PATH']}"}

    if policy == "local":
        with pytest.raises(Exception, match=r"(?s)local` needs a standby Redis.*out of order"):
            serve(rules, env=env)
    else:
        assert "there is no standby Redis" in serve(rules, env=env).log
