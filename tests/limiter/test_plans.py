"""Cases, billing days, usage and the RateLimit headers, on one Redis and on a cluster."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from ratekeeper.v1 import limiter_pb2 as pb
from tests.admin import result, run
from tests.calls import api, ask, at_once, check, check_request

ALGORITHMS = "token_bucket", "fixed_window", "sliding_log", "sliding_window"
RULES = """
domain: test
headers: all
limits:
  - name: monthly
    when: {org: "*"}
    per: org
    rate: 10/month
    algorithm: fixed_window
    starts: billing_day
    cases:
      - {when: {plan: pro}, rate: 50/month}
      - {when: {path: /export}, cost: 4}
  - {name: fast, when: {org: "*"}, per: org, rate: 1000/d}
  - {name: slots, when: {job: "*"}, concurrency: 1, cases: [{when: {plan: pro}, concurrency: 3}]}
""" + "".join(
    f"  - {{name: {each}, when: {{limit: {each}}}, per: user, rate: 5/d, algorithm: {each},\n"
    "     cases: [{when: {plan: pro}, rate: 50/d}]}\n"
    for each in ALGORITHMS
)


@pytest.fixture
def service(on_any_topology):
    return on_any_topology


def admitted(service, attributes):
    return sum(check(service, attributes, hold=True).allowed for _ in range(55))


def usage(service, attributes):
    asked = pb.UsageRequest(domain="test", attributes=check_request(attributes).attributes)
    return {each.name: each for each in api(service, "Usage", asked, pb.UsageResponse).limits}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_change_of_plan_keeps_what_was_used(service, algorithm):
    plans = "prro", "pro", "free", "pro"

    assert [admitted(service, f"limit={algorithm} user=kim plan={each}") for each in plans] == [
        5,
        45,
        0,
        0,
    ]


def test_a_route_has_its_cost_on_every_plan(service):
    assert [
        admitted(service, f"org={each} plan={each} path=/export") for each in ("free", "pro")
    ] == [2, 12]


def test_a_case_chooses_the_concurrency(service):
    assert [admitted(service, f"job=1 plan={each}") for each in ("free", "pro")] == [1, 2]


def test_usage_shows_a_quota_past_its_limit_and_spends_nothing(service):
    check(service, "org=acme plan=pro", cost=30)

    for _ in range(2):
        found = usage(service, "org=acme plan=free")
        assert {name: (each.used, each.remaining, each.limit) for name, each in found.items()} == {
            "monthly": (30, 0, 10),
            "fast": (30, 970, 1000),
        }
    assert usage(service, "nobody=1") == {}


def test_a_month_starts_on_the_callers_day_whoever_looks_at_it(service):
    start = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(3)
    due_ms = (start - datetime.now(UTC)).total_seconds() * 1000
    caller = f"org=acme billing_day={start.day}"

    assert check(service, caller).limit.reset_after_ms == pytest.approx(due_ms, abs=60_000)
    run(service, "inspect test org=acme", check=True)
    for attributes in "org=acme", caller:
        assert usage(service, attributes)["monthly"].reset_after_ms == pytest.approx(
            due_ms, abs=60_000
        )


def test_a_new_billing_day_keeps_the_count_and_the_end_of_the_month_under_way(service):
    sooner, later = ((datetime.now(UTC) + timedelta(days)).day for days in (3, 12))
    first = check(service, f"org=acme billing_day={sooner}").limit
    second = check(service, f"org=acme billing_day={later}").limit

    assert second.remaining == 8
    assert second.reset_after_ms == pytest.approx(first.reset_after_ms, abs=60_000)


def test_an_override_keeps_the_billing_day_and_the_routes_cost(service):
    caller = f"org=acme billing_day={(datetime.now(UTC) + timedelta(3)).day} path=/export"
    check(service, caller)
    run(service, "override set test org=acme --limit monthly --rate 20/month", check=True)

    assert admitted(service, caller) == 4
    assert check(service, caller).retry_after_ms <= 3 * 86_400_000
    assert result(service, "inspect test org=acme --limit monthly")["limits"][0]["used"] == 20


def test_headers_all_lists_every_limit_with_the_tightest_first(service):
    def names(header):
        return [item.split(";t=")[0] for item in header.split(", ")]

    to_envoy = {each.key: each.value for each in ask(service, "org=acme").response_headers_to_add}
    decision = at_once(service, 1, "org=acme")[0]

    assert names(to_envoy["RateLimit"]) == ['"monthly";r=9', '"fast";r=999']
    assert to_envoy["RateLimit-Policy"] == '"monthly";q=10;w=2592000, "fast";q=1000;w=86400'
    assert [(each.name, each.remaining) for each in (decision.limit, *decision.others)] == [
        *(("monthly", 8), ("fast", 998))
    ]


def test_headers_none_leaves_only_retry_after(serve):
    service = serve("{domain: test, headers: none, limits: [{name: a, rate: 1/d}]}")
    sent = {"x-forwarded-for": "192.0.2.1", "x-forwarded-uri": "/"}
    replies = [httpx.get(f"{service.http}/check/test", headers=sent) for _ in range(2)]

    assert [[name for name in each.headers if name.startswith("r")] for each in replies] == [
        [],
        ["retry-after"],
    ]
    assert check(service).hides_limits
