"""Named costs and counting by the response, on one Redis and on a cluster."""

from math import inf, nan

import grpc
import pytest

from harness.processes import wait_until
from ratekeeper.v1 import limiter_pb2 as pb
from tests.admin import result, run
from tests.calls import api, ask, at_once, check, descriptor, error_of, used

ALGORITHMS = "token_bucket", "fixed_window", "sliding_log", "sliding_window"
RULES = """
domain: test
limits:
  - {name: requests, when: {org: "*"}, per: org, rate: 100/d, refund_on: 5xx}
  - {name: output, when: {org: "*"}, per: org, rate: 9000/y, counts: output}
  - {name: spend, when: {org: "*"}, per: org, rate: 0.30/day, algorithm: fixed_window, counts: usd,
     decimals: 6}
  - {name: credit, when: {card: "*"}, per: card, rate: 99.99/month, decimals: 2}
  - {name: scanners, when: {ip: "*"}, per: ip, rate: 3/d, count_on: [404, 410], block_for: 10m}
  - {name: budget, when: {team: "*"}, per: team, rate: 3/d, block_for: 2d}
""" + "".join(
    f"  - {{name: {each}, when: {{limit: {each}}}, per: user, rate: 3/d, algorithm: {each},\n"
    "     reset_on: 2xx, refund_on: 5xx}\n"
    for each in ALGORITHMS
)


@pytest.fixture
def service(on_any_topology):
    return on_any_topology


def settle(service, decision, **costs):
    asked = pb.SettleRequest(receipt=decision.receipt, costs=costs)
    return api(service, "Settle", asked, pb.SettleResponse).settled


def report(service, decision, status, **costs):
    asked = pb.ReportRequest(ticket=decision.ticket, status=status, costs=costs)
    return api(service, "Report", asked, pb.ReportResponse).reported


def test_one_call_takes_every_cost_and_one_settlement_replaces_them(service):
    decision = check(service, "org=a", costs={"output": 2000, "usd": 0.031}, estimate=True)
    assert used(service, "org=a") == [1, 2000, 0.031]

    assert [settle(service, decision, output=312, usd=0.007) for _ in "12"] == [True, False]
    assert used(service, "org=a") == [1, 312, 0.007]


def test_an_estimate_that_is_not_replaced_stands(service):
    settle(service, check(service, "org=a", costs={"output": 2000}, estimate=True), usd=0.4)

    assert used(service, "org=a") == [1, 2000, 0.4]


def test_a_refusal_takes_none_of_the_costs(service):
    refused = check(service, "org=a", costs={"output": 10, "usd": 0.31})

    assert (refused.allowed, refused.limit.name, refused.limit.exact_remaining) == (
        False,
        "spend",
        0.3,
    )
    wait_until(lambda: used(service, "org=a") == [0, 0, 0])


def test_money_is_exact_and_a_finer_cost_rounds_up(service):
    assert all(check(service, "org=a", costs={"usd": each}).allowed for each in (0.1, 0.1, 0.1))
    assert check(service, "org=b", costs={"usd": 0.1 + 0.2}).allowed
    assert not check(service, "org=b").allowed
    check(service, "org=c", costs={"usd": 1e-9, "output": 0.5})
    check(service, "card=1", costs={"": 0.0042})
    check(service, "card=1", cost=2)

    assert (used(service, "org=c"), used(service, "card=1")) == ([1, 1, 0.000001], [2.01])


def test_an_override_has_the_limits_decimals(service):
    check(service, "org=a", costs={"usd": 0.25})
    run(service, "override set test org=a --limit spend --rate 1.75/day", check=True)

    [found] = result(service, "inspect test org=a --limit spend")["limits"]
    assert (found["remaining"], found["size"], found["terms"][:6]) == (1.5, 1.75, "1.75/d")


@pytest.mark.parametrize("cost", [-1, nan, inf])
def test_a_cost_that_is_no_amount_changes_nothing(service, cost):
    error = error_of(check, service, "org=a", costs={"output": 1, "usd": cost})

    assert error.code() is grpc.StatusCode.INVALID_ARGUMENT and "`usd`" in error.details()
    assert used(service, "org=a") == [0, 0, 0]


def test_a_cost_that_no_limit_counts_is_logged_and_shown(service):
    check(service, "org=a", costs={"ouput": 1})

    assert "the cost `ouput`, but no limit there `counts` it" in service.log
    assert "`ouput`" in run(service, "doctor").stdout


def test_a_report_charges_once_the_costs_that_the_check_did_not_name(service):
    decision = check(service, "org=a", costs={"usd": 0.01})

    assert [report(service, decision, 200, output=9500, usd=0.2) for _ in "12"] == [True, False]
    assert used(service, "org=a") == [1, 9500, 0.01]
    assert not check(service, "org=a").allowed


def test_a_report_refunds_nothing_that_a_settlement_may(service):
    decision = check(service, "org=a", costs={"output": 2000}, estimate=True)
    report(service, decision, 502, output=7, usd=0.1)
    settle(service, decision, output=5)

    assert used(service, "org=a") == [0, 5, 0]


@pytest.mark.parametrize("cost", [1, 3])
@pytest.mark.parametrize("costs", [{}, {"output": 5}])
@pytest.mark.parametrize("order", [1, -1])
def test_a_report_and_a_settlement_give_a_plain_cost_back_once(service, cost, costs, order):
    check(service, "org=a", cost=10)
    decision = check(service, "org=a", cost=cost, costs=costs, estimate=True)
    for step in [lambda: report(service, decision, 500), lambda: settle(service, decision)][
        ::order
    ]:
        step()

    assert used(service, "org=a")[0] == 10


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_parallel_guesses_cannot_pass_and_a_success_clears_the_count(service, algorithm):
    caller = f"limit={algorithm} user=kim org=a"
    passed = [each for each in at_once(service, 20, caller) if each.allowed]
    assert len(passed) == 3

    report(service, passed[0], 401)
    assert [report(service, passed[1], 503) for _ in "12"] == [True, False]
    assert used(service, f"limit={algorithm} user=kim") == [2]
    report(service, passed[2], 204)
    assert sum(each.allowed for each in at_once(service, 20, caller)) == 3
    assert not report(service, passed[2], 204) and not check(service, caller).allowed


def test_a_success_that_names_two_callers_clears_neither(service):
    check(service, "limit=sliding_log user=kim")
    report(service, check(service, "limit=sliding_log user=me user=kim"), 200)

    assert used(service, "limit=sliding_log user=kim") == [2]


def test_an_abandoned_request_is_neither_cleared_nor_counted_as_a_failure(service):
    report(service, check(service, "limit=sliding_log user=kim ip=a"), 499)

    assert used(service, "limit=sliding_log user=kim") == [1]
    assert used(service, "ip=a") == [0]


def test_count_on_charges_only_such_responses_and_they_earn_a_ban(service):
    for status in 200, 404, 200, 410, 500, 404:
        decision = check(service, "ip=1")
        assert decision.allowed and report(service, decision, status)

    refused = check(service, "ip=1")
    assert (refused.reason, refused.ticket) == (pb.Decision.BANNED, "")


def test_a_late_charge_from_envoy_earns_a_ban(service):
    for _ in range(3):
        ask(service, descriptor("team=a", "ratekeeper.settle=1", cost=1))

    assert check(service, "team=a").reason == pb.Decision.BANNED


def test_a_report_follows_its_callers_override(service):
    run(service, "override set test ip=1 --rate 5/h", check=True)
    for _ in range(4):
        report(service, check(service, "ip=1"), 404)
    assert check(service, "ip=1").limit.remaining == 1

    run(service, "override remove test ip=1", check=True)
    assert used(service, "ip=1") == [4]


def test_a_ticket_holds_no_value_and_a_made_up_one_is_an_error(service):
    decision = check(service, "ip=" + "s" * 50_000)
    assert len(decision.ticket) < 120

    decision.ticket = decision.ticket[:-3]
    assert error_of(report, service, decision, 404).details() == "this is not a ticket"
