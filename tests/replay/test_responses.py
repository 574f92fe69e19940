"""A replay charges, refunds and clears by each line's status and costs, as a gateway would."""

import json

import pytest

from tests.command_line import run_json

RULES = """
domain: test
limits:
  - name: login
    when: {path: "/users/{name}/login"}
    per: "param:name"
    rate: 2/h
    reset_on: 2xx
    refund_on: 5xx
  - {name: scanners, when: {path: /files/*}, per: client_ip, rate: 2/m, count_on: 404,
     block_for: 1h}
  - {name: spend, when: {path: /chat}, rate: 1.50/d, counts: usd, decimals: 2}
  - name: plans
    when: {path: /api/*}
    rate: 4/d
    cases: [{when: {path: /api/export}, cost: 3}]
"""
LINES = {
    "combined": '192.0.2.1 - - [01/Jan/2026:00:{:02}:00 +0000] "GET {} HTTP/1.1" {} 5',
    "envoy": '[2026-01-01T00:{:02}:00.000Z] "GET {} HTTP/1.1" {} - 0 5 1 1 "192.0.2.1"'
    ' "a" "b" "c" "d"',
    "json": '{{"time": "2026-01-01T00:{:02}:00Z", "ip": "192.0.2.1", "path": "{}", "status": {}}}',
}


def replayed(write, lines):
    report = run_json("replay", write(RULES), "--log", write("\n".join(lines), "log"))
    return {each["name"]: each["refused"] for each in report["limits"]}, report["warnings"]


@pytest.mark.parametrize("form", LINES)
def test_statuses_count(write, form):
    # Kim's last two are refused, so the success among them clears nothing.
    logins = [("kim", each) for each in (401, 200, 401, 503, 401, 200, 401)] + [("lee", 401)]
    requests = [(0, f"/users/{name}/login", status) for name, status in logins]
    requests += [(1, "/files/a", each) for each in (200, 200, 404, 200, 404)] + [
        (30, "/files/a", 200)
    ]
    requests += [(31, f"/api/{each}", 200) for each in ("export", "export", "items", "items")]

    refused, warnings = replayed(write, [LINES[form].format(*each) for each in requests])
    assert refused == {"login": 2, "scanners": 1, "spend": 0, "plans": 2}
    assert [each.split(",")[0] for each in warnings] == ["the log has no usd"]


def test_a_named_cost_comes_from_the_field_of_its_name(write):
    costs = 0.75, "junk", 0.745, 0.01
    lines = [json.dumps({"time": 1_800_000_000, "path": "/chat", "usd": each}) for each in costs]

    assert replayed(write, lines)[0]["spend"] == 1
