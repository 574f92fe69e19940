"""ratekeeper.v1, over grpcio."""

import json
import subprocess

import pytest

from harness.processes import wait_until
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper.v1.limiter_pb2 import Decision
from ratekeeper_server.limiter import Reason
from tests.calls import (
    OVER,
    api,
    ask,
    at_once,
    check,
    check_many,
    check_request,
    descriptor,
    error_of,
    on_lease,
    passes,
    settle,
)

RULES = """
domain: test
access:
  - deny: 192.0.2.66
  - exempt: 10.0.0.0/8
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 10/d, burst: 4}
  - {name: teams, when: {team: "*"}, per: team, rate: 2/d, algorithm: sliding_log}
  - {name: trial, when: {trial: "*"}, rate: 1/d, shadow: true, block_for: 1d}
  - {name: three, when: {trial: "*"}, rate: 3/d}
  - {name: slots, when: {job: "*"}, concurrency: 1}
  - {name: short, when: {blink: "*"}, concurrency: 1, lease: 100ms}
  - {name: queue, when: {queue: "*"}, rate: 1/h, algorithm: leaky_bucket, burst: 5}
  - {name: shed, when: {shed: "*"}, rate: 10/d, reserve: {share: 20%, when: {tier: gold}}}
  - {name: bytes, when: {bytes: "*"}, rate: 100/d}
---
domain: tree
descriptors:
  - key: a
    descriptors: [{key: b, rate_limit: {unit: day, requests_per_unit: 2}}]
"""


def left(service, attributes):
    return check(service, attributes, cost=0).limit.remaining


def test_the_reasons_are_the_protos():
    assert {each.name: each.value for each in Reason} == dict(Decision.Reason.items())


def test_a_decision_has_the_whole_answer(service):
    first, *_, refused = at_once(service, 5, "user=kim")
    state = {"name": "users", "count": 10, "period_ms": 86_400_000, "refill_after_ms": 8_640_000}

    assert first == Decision(
        allowed=True, limit={**state, "remaining": 3, "reset_after_ms": 8_640_000}
    )
    assert refused == Decision(
        reason=Decision.RATE,
        limit={**state, "over": True, "reset_after_ms": 4 * 8_640_000},
        retry_after_ms=8_640_000,
        response={"status": 429},
    )
    assert check(service, "user=bo", cost=5).reason == Decision.NEVER_FITS


def test_the_tightest_limit_decides_and_a_refusal_takes_nothing(service):
    decisions = at_once(service, 3, "user=kim team=red")

    assert [(each.limit.name, each.allowed) for each in decisions] == [
        *(("teams", True), ("teams", True), ("teams", False))
    ]
    assert left(service, "user=kim") == 2


def test_shadow_limits_report_and_change_nothing(service):
    decisions = at_once(service, 5, "trial=1")

    assert [each.allowed for each in decisions] == [True] * 3 + [False] * 2
    assert [each.shadow[0].over for each in decisions] == [False] + [True] * 4
    assert {each.limit.name for each in decisions} == {"three"}
    assert decisions[-1].retry_after_ms == 86_400_000 // 3


def test_unmatched_exempt_and_denied_requests_never_touch_redis(service, db):
    db.config_resetstat()
    attributes = "other=1", "user=kim client_ip=10.1.2.3", "user=kim client_ip=192.0.2.66"

    assert [check(service, each).reason for each in attributes] == [Decision.NO_LIMIT] * 2 + [
        Decision.DENIED
    ]
    assert [passes(service, each) for each in attributes] == [True, True, False]
    assert "cmdstat_evalsha" not in db.info("commandstats")


def test_an_unknown_domain_is_an_error_for_that_check_alone(service):
    error = error_of(check, service, "user=kim", domain="tset")
    assert (error.code().name, error.details()) == ("NOT_FOUND", "no rules have the domain `tset`")

    decisions = check_many(
        service, [check_request("user=kim", domain=name) for name in ("tset", "test")]
    )
    assert [(each.allowed, each.error.code) for each in decisions] == [(False, 5), (True, 0)]


def test_an_inline_limit_needs_no_rules(service):
    def passed(attributes, **limit):
        return sum(
            each.allowed for each in at_once(service, 9, attributes, domain="none", limit=limit)
        )

    assert [passed("a=1 b=2", rate="3/d"), passed("b=2 a=1", rate="3/d")] == [3, 0]
    assert passed("a=1 b=2", rate="4/d") == 4
    assert [passed("a=1", name="n", rate=rate) for rate in ("2/d", "5/d")] == [2, 3]
    assert [passed(f"client_ip=2001:db8::{n}", rate="2/d") for n in (1, 2)] == [2, 0]
    error = error_of(check, service, limit={"rate": "1/s", "algorithm": "slidinglog"})
    assert "did you mean `sliding_log`" in error.details()


def test_attributes_are_one_descriptor_for_the_peers_form(service):
    assert ask(service, "a=1 b=2", domain="tree").statuses[0].limit_remaining == 1
    assert [each.allowed for each in at_once(service, 2, "a=1 b=2", domain="tree")] == [True, False]


def test_raw_values_share_the_count_of_the_same_text(service):
    sent = pb.CheckRequest(domain="test", attributes=[{"name": "user", "raw_value": "é".encode()}])
    api(service, "Check", sent, Decision)

    assert left(service, "user=é") == 3


def test_only_a_hold_takes_a_slot(service):
    assert [(each.allowed, each.lease) for each in at_once(service, 2, "job=1")] == [(True, "")] * 2
    assert service.log.count("takes no slot") == 1

    held = check(service, "job=1", hold=True)
    assert held.lease_ms == 60_000
    assert check(service, "job=1").reason == Decision.CONCURRENCY
    steps = "Renew", "Release", "Release", "Renew"
    assert [on_lease(service, step, held.lease) for step in steps] == [True, True, False, False]
    assert error_of(on_lease, service, "Release", "nonsense").code().name == "INVALID_ARGUMENT"


def test_a_silent_holder_loses_its_slot(service):
    lease = check(service, "blink=1", hold=True).lease

    wait_until(lambda: check(service, "blink=1").allowed)
    assert not on_lease(service, "Renew", lease)


def test_a_leaky_bucket_returns_its_delay(service):
    decisions = at_once(service, 4, "queue=1", max_delay_ms=7_200_000)

    assert [each.delay_ms for each in decisions if each.allowed] == [0, 3_600_000, 7_200_000]


def test_a_reserve_works_on_a_rate(service):
    ordinary, gold = (
        at_once(service, 12, f"shed=1 {tier}") for tier in ("tier=gold tier=free", "tier=gold")
    )

    assert [sum(each.allowed for each in group) for group in (ordinary, gold)] == [8, 2]
    assert ordinary[-1].response.status == 503


def test_settling_charges_into_debt_and_counts_once(service):
    receipt = check(service, "bytes=1", cost=10, estimate=True).receipt

    assert [settle(service, receipt, 299) for _ in range(2)] == [True, False]
    assert check(service, "bytes=1").retry_after_ms == pytest.approx(2 * 86_400_000, abs=30_000)


def test_a_refund_never_lifts_a_bucket_over_its_size(service):
    receipt = check(service, "bytes=1", cost=60, estimate=True).receipt
    ask(service, descriptor("bytes=1", cost=50, is_negative_hits=True))

    assert settle(service, receipt, 0)
    assert left(service, "bytes=1") == 100


def test_only_a_true_receipt_settles(service):
    receipt = check(service, "user=kim", cost=4, estimate=True).receipt
    check(service, "user=bob", cost=4)

    assert not check(service, "user=kim", estimate=True).receipt
    assert not settle(service, receipt.replace(b"kim", b"bob"), 0)
    assert error_of(settle, service, b"junk", 0).code().name == "INVALID_ARGUMENT"
    assert left(service, "user=bob") == 0


def test_a_limit_added_after_the_check_gets_no_refund(serve, write):
    rules = "{domain: test, limits: [{name: old, rate: 10/d}%s]}"
    before, after = serve(write(rules % "", "old.yaml")), serve(rules % ", {name: new, rate: 5/d}")
    receipt = check(before, cost=5, estimate=True).receipt
    check(after, cost=5)

    assert settle(after, receipt, 0)
    assert (left(before, ""), left(after, "")) == (5, 0)


def test_a_ban_holds_on_every_instance(serve):
    first, second = (
        serve("{domain: test, limits: [{name: n, rate: 1/ms, block_for: 1h}]}") for _ in range(2)
    )
    at_once(first, 2)

    assert check(second).reason == Decision.BANNED


def test_a_repeated_attribute_charges_each_value_up_to_a_cap(service):
    assert check(service, "user=a user=b user=a").allowed
    assert [left(service, f"user={name}") for name in "abc"] == [3, 3, 4]

    many = " ".join(f"user={n}" for n in range(17))
    assert check(service, many).reason == Decision.TOO_LARGE
    assert ask(service, many).overall_code == OVER


def test_size_limits(service):
    assert check(service, "a=b " * 4097).reason == Decision.TOO_LARGE
    assert check(service, "a=" + "b" * 2**20).reason == Decision.TOO_LARGE
    assert len(at_once(service, 1000, "user=kim")) == 1000
    assert "1000 checks" in error_of(at_once, service, 1001).details()


def test_every_envoy_status_reports_the_tightest_limit_by_its_rate(service):
    reply = ask(service, "user=kim", "bytes=1", hits_addend=2)

    assert [
        (s.current_limit.name, s.current_limit.requests_per_unit, s.limit_remaining)
        for s in reply.statuses
    ] == [("users", 10, 2)] * 2


def test_envoys_release_meets_no_limit(serve):
    service = serve("{domain: test, limits: [{name: n, concurrency: 1}, {name: r, rate: 2/d}]}")
    lease = ask(service, "path=/").dynamic_metadata["lease"]

    assert not ask(service, f"ratekeeper.lease={lease}").dynamic_metadata
    assert passes(service, "path=/")


def test_grpcurl(service, program):
    sent = {"domain": "test", "attributes": [{"name": "user", "value": "kim"}]}
    command = [
        program("grpcurl"),
        "-plaintext",
        "-d",
        json.dumps(sent),
        service.grpc,
        "ratekeeper.v1.Limiter/Check",
    ]

    assert json.loads(subprocess.check_output(command))["limit"]["remaining"] == "3"


def test_a_leaky_bucket_can_be_settled(service):
    assert settle(service, check(service, "queue=1", cost=4, estimate=True).receipt, 1)
    assert left(service, "queue=1") == 5


def test_shadow_limits_leave_nothing_that_is_enforced(serve, write):
    rules = """{domain: test, limits: [
        {name: real, concurrency: 9}, {name: trial, concurrency: 1, block_for: 1h, shadow: %s}]}"""
    trying, enforcing = (serve(write(rules % each, f"{each}.yaml")) for each in ("true", "false"))
    leases = [each.lease for each in at_once(trying, 2, hold=True)]

    assert [on_lease(trying, step, lease) for step in ("Renew", "Release") for lease in leases] == [
        True
    ] * 4
    assert check(enforcing).allowed


def test_behind_envoy_each_limit_goes_by_its_own_descriptors(serve):
    service = serve("""
        domain: test
        access: [{allow: 192.0.2.1}, {deny: all}]
        limits:
          - {name: tokens, when: {budget: llm}, per: user, rate: 100/d}
          - {name: by-address, per: client_ip, rate: 10/d}
          - {name: by-user, per: user, rate: 5/d, cost: 1}
    """)
    budget = "budget=llm", "user=kim"
    assert passes(service, "remote_address=192.0.2.1", descriptor(*budget, cost=0))
    assert passes(service, descriptor(*budget, "ratekeeper.settle=1", cost=98))

    looks = "user=kim budget=llm", "user=kim", "user=bo"
    assert [left(service, f"client_ip=192.0.2.1 {each}") for each in looks] == [2, 4, 5]
    assert ask(service, "remote_address=192.0.2.1", hits_addend=99).statuses[0].limit_remaining == 9
