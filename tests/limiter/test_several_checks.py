"""One web request that is checked more than once, and one that leaves attributes out."""

import pytest

from harness.processes import wait_until
from ratekeeper.v1 import limiter_pb2 as pb
from tests.calls import check, check_many, check_request, settle, used

RULES = """
domain: test
trusted_proxies: [10.0.0.0/8]
client_ip_header: CF-Connecting-IP
limits:
  - {name: site, when: {ip: "*"}, per: ip, rate: 4/y}
  - {name: slots, when: {ip: "*"}, per: ip, concurrency: 9}
  - {name: users, when: {user: "*"}, per: user, rate: 10/y}
  - {name: keys, when: {path: "/a/{id}"}, per: ["header:X-Key", "cookie:s", "param:id"], rate: 1/y}
"""


@pytest.fixture
def service(on_any_topology):
    return on_any_topology


def twice(service, attributes, **fields):
    first = check_request("ip=1", hold=True)
    assert check(service, "ip=1", hold=True).allowed
    return check(service, attributes, hold=True, earlier=[first], **fields)


def test_a_second_check_takes_only_what_the_first_did_not(service):
    assert [twice(service, "ip=1 user=kim").allowed for _ in range(4)] == [True] * 4
    assert used(service, "ip=1 user=kim") == [4, 4, 4]


def test_a_second_check_that_meets_nothing_new_has_no_limit(service):
    assert twice(service, "ip=1").reason == pb.Decision.NO_LIMIT


def test_a_second_check_with_a_larger_cost_takes_the_difference(service):
    assert twice(service, "ip=1 user=kim", cost=3).allowed
    assert used(service, "ip=1 user=kim") == [3, 3, 3]


def test_a_second_check_can_settle_a_limit_that_the_first_has_filled(service):
    check(service, "ip=1", cost=3)
    decision = twice(service, "ip=1 user=kim", estimate=True)

    assert decision.allowed and settle(service, decision.receipt, 6)
    assert used(service, "ip=1 user=kim") == [9, 1, 6]


def test_inline_limits_can_go_together_with_the_rules(service):
    part = pb.Part(attributes=check_request("team=a").attributes, limit={"rate": "2/y"})
    verdicts = [check(service, "user=kim", together=[part]).allowed for _ in "123"]

    assert verdicts == [True, True, False]
    wait_until(lambda: used(service, "user=kim") == [2])


def test_a_check_that_may_lack_attributes_counts_nothing_and_learns_which(service):
    (answer,) = check_many(service, [check_request("user=kim", covers=[0])])
    names = "client_ip,cookie:s,header:cf-connecting-ip,header:x-key,inner path,ip,method,path,user"

    assert (answer.reason, answer.reads.names) == (pb.Decision.INCOMPLETE, names.split(","))
    assert check(service, "user=kim", covers=[7]) == answer
    assert check(service, "user=kim", covers=[7, answer.reads.version]).limit.remaining == 9
