"""What the first release stored still works, and its instances can run beside ours."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_until
from ratekeeper import Client, Limit
from tests.admin import result, run
from tests.boundaries import HOUR, wait_out_the_end_of
from tests.calls import ask, at_once, check, on_lease, passes, remaining, settle
from tests.requirements import first_release

ALGORITHMS = "token_bucket", "fixed_window", "sliding_log", "sliding_window"
RULES = """
domain: tree
descriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 40}}]
---
domain: test
limits:
  - {name: queue, when: {limit: leaky_bucket}, per: user, rate: 1/d, burst: 39,
     algorithm: leaky_bucket}
  - {name: slots, when: {limit: slots}, per: user, concurrency: 40}
  - {name: login, when: {path: /Login}, per: [client_ip, path, "header:Authorization"],
     rate: 1/d, block_for: 2d}
""" + "".join(
    f"  - {{name: {each}, when: {{limit: {each}}}, per: user, rate: 40/d, algorithm: {each}}}\n"
    for each in ALGORITHMS
)
LOGIN = "path=/Login client_ip=2001:db8::1 header:authorization=k1"


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    return first_release(tmp_path_factory.mktemp("release"))


@pytest.fixture
def old(serve, format_1):
    service = serve(RULES, env=format_1)
    assert not check(
        service, "limit=token_bucket user=probe"
    ).limit.refill_after_ms  # It is the old code.
    return service


def admitted(service, attributes):
    return sum(each.allowed for each in at_once(service, 100, attributes, hold=True))


def test_counters_bans_leases_and_receipts_carry_over(old, service):
    limits = [f"limit={each} user=kim" for each in (*ALGORITHMS, "leaky_bucket")]
    receipts = [check(old, each, cost=30, estimate=True).receipt for each in limits]
    lease = check(old, "limit=slots user=kim", cost=40, hold=True).lease
    ask(old, "user=kim", domain="tree", hits_addend=30)
    assert [each.allowed for each in at_once(old, 2, LOGIN)] == [True, False]

    assert remaining(service, "user=kim", domain="tree") == 10
    assert check(service, LOGIN, cost=0).reason == check(old, LOGIN, cost=0).BANNED
    assert admitted(service, "limit=slots user=kim") == 0
    assert on_lease(service, "Renew", lease) and on_lease(service, "Release", lease)
    assert admitted(service, "limit=slots user=kim") == 40
    assert [(settle(service, each, 25), settle(service, each, 0)) for each in receipts] == [
        (True, False)
    ] * 5
    assert [admitted(service, each) for each in limits] == [15] * 5


@pytest.mark.parametrize("rate", ["60/d", "60/h", "60/7d"])
def test_overrides_carry_over_with_what_was_used_under_them(old, serve, rate):
    wait_out_the_end_of(HOUR)
    run(old, "override set test user=lee --block", check=True)
    for each in ALGORITHMS:
        run(old, f"override set test user=kim --limit {each} --rate {rate}", check=True)
        assert check(old, f"limit={each} user=kim", cost=50).allowed
    new = serve(RULES)

    assert [admitted(new, f"limit={each} user=kim") for each in ALGORITHMS] == [10] * 4
    assert admitted(new, "limit=token_bucket user=lee") == 0


def test_a_real_value_finds_an_old_override(old, service):
    run(old, "override set test user=vip --limit token_bucket --block", check=True)
    run(service, "override set test user=vip --limit slots --block", check=True)

    for search, found in ("vip", 2), ("user=vip", 2), ("lee", 0):
        assert len(result(service, f"override list --search {search}")["overrides"]) == found


def test_an_export_of_overrides_is_imported(old, serve):
    run(old, "override set test user=lee --limit token_bucket --block", check=True)
    export = run(old, "override export", check=True).stdout
    new = serve(RULES, "--prefix", "elsewhere")
    assert check(new, "limit=token_bucket user=lee").allowed

    run(new, "override import -", input=export, check=True)
    wait_until(lambda: not check(new, "limit=token_bucket user=lee", cost=0).allowed)


def test_the_old_release_reads_what_we_store(old, service):
    run(service, "override set test user=lee --block --for 1h", check=True)
    lease = check(service, "limit=slots user=kim", hold=True).lease
    receipt = check(service, "limit=token_bucket user=kim", estimate=True).receipt

    assert on_lease(old, "Release", lease) and settle(old, receipt, 40)
    assert admitted(old, "limit=token_bucket user=kim") == 0
    wait_until(lambda: not check(old, "limit=sliding_log user=lee", cost=0).allowed)


def test_an_old_and_a_new_instance_together_admit_exactly_the_limit(old, service):
    def together(allows):
        with ThreadPoolExecutor(4) as pool:
            return sum(pool.map(allows, [old, service] * 50))

    for limit in *ALGORITHMS, "leaky_bucket", "slots":
        attributes = f"limit={limit} user=kim"
        assert together(lambda each, sent=attributes: check(each, sent, hold=True).allowed) == 40
    assert together(lambda each: passes(each, "user=kim", domain="tree")) == 40


def test_inline_limits_keep_their_keys(old, service):
    limit = Limit("5/86400s", algorithm="fixed_window", count_denied=True)
    callers = (
        {"user": "kim"},
        {"group": "login", "methods": "POST", "key": "192.0.2.7/32"},
        {"route": "/search search", "client_ip": "192.0.2.7"},
    )
    with Client(old.grpc, domain="app", timeout=10) as before:
        for caller in callers:
            before.check(caller, 3, limit=limit)
    with Client(service.grpc, domain="app", timeout=10) as after:
        assert [after.check(each, limit=limit).remaining for each in callers] == [1, 1, 1]


OLD_CLIENT = """
import sys, ratekeeper
assert not hasattr(ratekeeper.Client, "usage")  # It is the old code.
limiter = ratekeeper.Client(sys.argv[1], domain="test", timeout=10, on_failure="closed")
kim, slots = {"limit": "token_bucket", "user": "kim"}, {"limit": "slots", "user": "kim"}
limiter.settle(limiter.check(kim, 30, estimate=True), 10)
with limiter.hold(slots, 40):
    print(limiter.check(slots).reason.name, end=" ")
print(limiter.check(slots).reason.name, limiter.check(kim).remaining)
"""


def test_the_old_client_works_with_our_service(format_1, service):
    command = [sys.executable, "-c", OLD_CLIENT, service.grpc]
    printed = subprocess.check_output(command, env=os.environ | format_1, text=True)

    assert printed == "CONCURRENCY WITHIN_LIMITS 29\n"
