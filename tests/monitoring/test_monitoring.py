"""Metrics, the log of refusals, and what instances tell each other."""

import json

import httpx

from harness.processes import child, free_port, is_listening, wait_until
from harness.servers import RATEKEEPER, Service
from tests.calls import ask, at_once, check, check_many, check_request, metric, samples

RULES = """
domain: test
limits:
  - {name: 'a "b"', when: {user: "*"}, per: user, rate: 10/d}
  - {name: trial, when: {user: "*"}, per: user, rate: 4/d, shadow: true}
  - {name: open, when: {team: "*"}, per: team, rate: 0/d, show_values: true}
  - {name: http, when: {path: /}, rate: 1000/d}
"""


def decisions(service):
    found = samples(f"{service.http}/metrics")
    return {
        (each.labels["limit"], each.labels["result"]): each.value
        for each in found
        if each.name == "ratekeeper_decisions_total" and each.value
    }


def test_each_limits_results_are_counted(serve):
    service = serve(RULES)
    at_once(service, 13, "user=kim")
    check(service, "user=lee team=x")
    check(service)

    assert decisions(service) == {
        ('a "b"', "allowed"): 8,
        ('a "b"', "near_limit"): 2,
        ('a "b"', "refused"): 3,
        ('a "b"', "refused_by_other"): 1,
        ("trial", "allowed"): 3,
        ("trial", "near_limit"): 1,
        ("trial", "shadow_refused"): 9,
        ("trial", "refused_by_other"): 1,
        ("open", "refused"): 1,
    }
    names = "requests_total", "unmatched_total", "latency_seconds_count", "batch_size_sum"
    assert [metric(service, name) for name in names] == [14, 1, 14, 14]


def test_series_do_not_grow_with_traffic(serve):
    service, counts = serve(RULES), []
    for start in 0, 500:
        inline = [{"rate": f"{n + 1}/d", "name": f"n{n}"} for n in range(start, start + 500)]
        check_many(service, [check_request(domain=each["name"], limit=each) for each in inline])
        check_many(service, [check_request(f"user={n}") for n in range(start, start + 500)])
        counts.append(len(samples(f"{service.http}/metrics")))

    assert counts[0] == counts[1]


def test_workers_are_summed(serve):
    service = serve(RULES, "--workers", "3")
    with httpx.Client(headers={"connection": "close", "x-forwarded-uri": "/"}) as http:
        for _ in range(40):
            http.get(f"{service.http}/check/test")

    wait_until(lambda: decisions(service) == {("http", "allowed"): 40})
    # Each scrape has a new connection, and so may reach any worker.
    assert [decisions(service) for _ in range(12)] == [{("http", "allowed"): 40}] * 12


def test_refusals_are_logged_masked_and_sampled(serve):
    service = serve(RULES, "--log-format", "json", "--log-refusals", "warning")
    at_once(service, 12, "user=kim@example.com")
    check_many(service, [check_request("team=red\x1b[2J")] * 3)

    def logged():
        lines = map(json.loads, service.log.splitlines())
        return {each["caller"]: each for each in lines if "caller" in each}

    wait_until(lambda: len(logged()) == 2)
    [line] = [each for name, each in logged().items() if name.startswith("team='red\\x1b[2J...#")]
    assert line | {"level": "warning", "refused": 3} == line
    assert "kim" not in service.log
    check_many(service, [check_request(f"team={n}") for n in range(1000)])
    wait_until(lambda: "995 more are not logged" in service.log)
    assert len(logged()) == 7


def test_each_instance_knows_of_all(serve):
    first, second = (
        serve(RULES, "--name", "first"),
        serve(RULES, "--name", "second", "--workers", "2"),
    )

    def overview():
        return httpx.post(f"http://{first.admin}/api/overview", json={}).json()

    wait_until(lambda: [each["workers"] for each in overview()["instances"]] == [1, 2])
    for each in first, second:
        at_once(each, 3, "team=red")
    wait_until(lambda: sum(each["refused"] for each in overview()["seconds"]) == 6)
    assert overview()["callers"] == [
        {"domain": "test", "limit": "open", "caller": "team=red", "refused": 6}
        | {"attributes": [["team", "red"]]}
    ]
    second.process.terminate()
    wait_until(lambda: [e["status"] for e in overview()["instances"]] == ["running", "stopped"])


def test_the_peers_names_under_envoy_env(db, redis_url, write, tmp_path, stack):
    inner = {"key": "user", "rate_limit": {"unit": "day", "requests_per_unit": 10}}
    rules = {
        "domain": "test",
        "descriptors": [{"key": "plan", "value": "free", "descriptors": [inner]}],
    }
    write(json.dumps(rules), "config/rules.yaml")
    grpc_port, port = free_port(), free_port()
    env = {"RUNTIME_ROOT": str(tmp_path), "REDIS_URL": redis_url, "USE_PROMETHEUS": "true"}
    env |= {"PROMETHEUS_ADDR": f"127.0.0.1:{port}", "PROMETHEUS_PATH": "/stats"}
    ports = ["--grpc", f"127.0.0.1:{grpc_port}", "--http", "127.0.0.1:0", "--admin", "127.0.0.1:0"]
    running = stack.enter_context(
        child([RATEKEEPER, "serve", "--envoy-env", *ports], tmp_path / "log", env)
    )
    running.wait_until(lambda: is_listening(port))
    for cost in 5, 3, 2, 4:
        ask(Service(None, None, grpc_port, 0, 0), "plan=free user=kim", hits_addend=cost)

    found = {
        each.name.removeprefix("ratelimit_service_"): each
        for each in samples(f"http://127.0.0.1:{port}/stats")
    }
    kinds = "total_hits", "within_limit", "near_limit", "over_limit", "shadow_mode"
    assert [found[f"rate_limit_{kind}"].value for kind in kinds] == [14, 10, 2, 4, 0]
    assert found["rate_limit_total_hits"].labels == {
        "domain": "test",
        "key1": "plan_free",
        "key2": "user",
    }
    assert found["total_requests"].value == found["response_time_seconds_count"].value == 4


def test_a_refusal_by_an_inline_limit_names_it_and_the_address(serve):
    service = serve(RULES)
    check(service, "client_ip=192.0.2.1", domain="app", limit={"name": "search", "rate": "0/d"})

    wait_until(lambda: "'app/(inline) search' refused 1 of client_ip=192.0.2.1" in service.log)
