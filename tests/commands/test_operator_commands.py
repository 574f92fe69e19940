"""check, inspect, reset and doctor, and who may use the admin port."""

import httpx
import pytest
import redis

from harness.processes import free_port, wait_until
from harness.servers import Service, local_redis
from tests.admin import result, run
from tests.calls import check, passes, settle

RULES = """
domain: test
access: [{deny: 203.0.113.7}]
limits:
  - {name: login, when: {path: /login}, per: client_ip, rate: 2/d, block_for: 1h}
  - {name: api, when: {path: /api}, per: user, rate: 10/d}
  - {name: exports, when: {path: /export}, per: user, concurrency: 3}
  - {name: all, when: {path: "*"}, rate: 100/d}
---
domain: tree
descriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 1}}]
"""
LOGIN = "path=/login client_ip=192.0.2.1"


def states(service, words):
    return {each["limit"]: each for each in result(service, f"inspect {words}")["limits"]}


def test_a_banned_caller_is_found_and_let_back_in_from_another_instance(service, serve):
    other = serve(RULES, "--log-level", "error", ready=False)
    assert [run(service, f"check test {LOGIN}").returncode for _ in range(3)] == [0, 0, 1]

    shown = run(other, "inspect test client_ip=::ffff:192.0.2.1").stdout
    assert "client_ip=192.0.2.1" in shown and "0 of 2" in shown and "banned for " in shown
    assert (
        run(other, "reset test client_ip=192.0.2.1").stdout
        == "Cleared client_ip=192.0.2.1 in login.\n"
    )
    assert "127.0.0.1 reset client_ip=192.0.2.1 in test/login" in other.log
    left = {name: each["remaining"] for name, each in states(other, f"test {LOGIN}").items()}
    assert left == {"login": 2, "all": 98}
    assert result(service, "check test client_ip=203.0.113.7")["reason"] == "denied"


def test_inspect_spends_nothing_and_shows_no_value(service):
    check(service, "path=/api user=kim@example.com", cost=4)
    check(service, "path=/export user=kim@example.com", hold=True)
    first, second = (states(service, "test user=kim@example.com") for _ in range(2))

    assert [each["api"]["remaining"] for each in (first, second)] == [6, 6]
    assert first["exports"]["slots_held"] == 1
    assert "kim" not in repr(first) and first["api"]["caller"].startswith("user=#")
    assert list(states(service, "test user=kim@example.com path=/api")) == ["api", "all"]


def test_inspect_leaves_out_a_limit_whose_attribute_was_not_given(service):
    check(service, "path=/login")
    assert list(states(service, "test user=kim path=/login")) == ["all"]
    assert states(service, "test client_ip= path=/login")["login"]["remaining"] == 1
    assert (
        "give client_ip" in run(service, "inspect test user=kim path=/login --limit login").stderr
    )


def test_a_whole_limit_is_reset_everywhere_and_stays_so(service, serve):
    for user in "ab":
        check(service, f"path=/api user={user}", cost=10)
    assert passes(service, "user=a", domain="tree")
    run(serve(RULES), "reset test --limit api --everyone", check=True)

    wait_until(lambda: check(service, "path=/api user=a", cost=0).allowed)
    assert check(service, "path=/api user=a").allowed
    later = serve(RULES)
    assert [states(later, f"test user={user}")["api"]["remaining"] for user in "ab"] == [9, 10]
    assert settle(later, check(later, "path=/api user=b", cost=5, estimate=True).receipt, 1)
    assert states(later, "test user=b")["api"]["remaining"] == 9
    assert not passes(later, "user=a", domain="tree")
    run(later, "reset tree user=a", check=True)
    assert passes(service, "user=a", domain="tree")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("inspect tset user=1", "did you mean `test`?"),
        ("inspect test usr=1", "give client_ip, or user"),
        ("reset test", "name no caller's bucket"),
        ("reset test user=1 --limit apo", "did you mean `api`?"),
        ("reset test --everyone", "name the limit"),
        ("reset test user=1 --limit all", "everyone shares the bucket"),
        ("override set test client_ip=203.0.113.0/24 --block", "use the rules' access list"),
        ("override set test user=#9f2c41d0 --block", "is a masked value"),
        ("check test user", "not key=value"),
    ],
)
def test_mistakes_are_named(service, words, message):
    done = run(service, words)
    assert done.returncode == 2 and message in done.stderr


def test_no_answer_has_its_own_exit_code(serve):
    no_redis = serve(RULES, redis=f"redis://127.0.0.1:{free_port()}", ready=False)
    nobody = Service(None, None, 0, 0, 0, free_port())

    assert [run(each, "check test path=/").returncode for each in (no_redis, nobody)] == [3, 3]
    assert result(no_redis, "doctor")["findings"][0]["check"] == "connection"


def test_doctor(serve, write, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    admin, service = redis.Redis.from_url(url), serve(RULES, redis=url)

    def troubles(service, *more):
        findings = result(service, "doctor", *more)["findings"]
        assert all(each["fix"] or each["level"] == "ok" for each in findings)
        return {f["check"]: f for f in findings if f["level"] != "ok" and f["check"] != "latency"}

    assert set(troubles(service)) == {"memory", "eviction"}
    admin.config_set("maxmemory", "100mb", "maxmemory-policy", "volatile-lru")
    assert troubles(service) == {}

    serve(write(RULES.replace("2/d", "3/d"), "other.yaml"), redis=url)
    admin.config_set("maxmemory-policy", "allkeys-lru")
    admin.execute_command("ACL SETUSER weak on >hunter2 ~* &* +@all -zadd -evalsha -script")
    found = troubles(None, "--redis", url.replace("//", "//weak:hunter2@"))
    assert {name: each["level"] for name, each in found.items()} == dict.fromkeys(
        ("eviction", "ACL", "decision", "rules"), "problem"
    )
    assert " +evalsha +zadd +script|load;" in found["ACL"]["fix"] and "hunter2" not in repr(found)
    assert run(service, "doctor").returncode == 1


@pytest.mark.parametrize(
    "headers",
    [
        {"content-type": "text/plain"},
        {"content-type": "application/json", "sec-fetch-site": "cross-site"},
        {"content-type": "application/json", "sec-fetch-site": "same-site"},
        {"content-type": "application/json", "host": "rebound.example:6070"},
    ],
)
def test_other_sites_are_kept_out(service, headers):
    reply = httpx.post(f"http://{service.admin}/api/rules", content="{}", headers=headers)
    assert reply.status_code == 403


def test_the_admin_token(serve, write):
    done = run(None, "serve --redis embedded --admin 0.0.0.0:0", write(RULES))
    assert done.returncode == 2 and "needs --admin-token" in done.stderr

    service = serve(RULES, "--admin-token", "s3cret")
    assert "RATEKEEPER_ADMIN_TOKEN" in run(service, "inspect test user=1").stderr
    assert run(service, "inspect test user=1 --admin-token s3cret").returncode == 0


def test_the_doctor_hears_of_mistakes_that_only_traffic_shows(serve):
    service = serve(RULES, "--prefix", "apart")
    serve(RULES, "--prefix", "apart", "--secret", "other")
    assert passes(service, "user=kim", domain="tset")
    assert not all(passes(service, "path=/api") for _ in range(11))
    wait_until(lambda: "lack user" in service.log)

    shown = run(service, "doctor").stdout
    for words in "the domain `tset`", "test/api refused requests that lack user", "secrets differ":
        assert words in shown
    assert shown.count("To fix the traffic") == 1


@pytest.mark.parametrize("kind", ["account", "override"])
def test_an_empty_listing_says_so(service, kind):
    assert run(service, f"{kind} list").stdout == f"There are no {kind}s.\n"
    assert result(service, f"{kind} list") == {f"{kind}s": []}


def test_a_listing_without_a_match_says_how_many_there_are(service):
    run(service, "override set test user=kim --limit api --block", check=True)

    for words in "--search lee", "tree":
        assert (
            run(service, f"override list {words}").stdout == "The only override does not match.\n"
        )
    assert run(service, "limits --search nothing").stdout == "None of the 5 limits matches.\n"


def test_a_period_with_a_margin_is_shown_in_its_parts(serve):
    service = serve("domain: test\nlimits: [{name: vendor, rate: 5000/86400250ms}]")

    assert "5000/d 250ms" in run(service, "limits").stdout


def test_serve_warns_of_a_misspelt_variable_and_of_no_other(serve):
    others = "JSON", "PORT", "REDIS_PORT", "REDIS_PORT_6379_TCP", "REDIS_SERVICE_HOST", "TEAM"
    env = {f"RATEKEEPER_{each}": "1" for each in ("LOGFORMAT", *others)}

    [warning] = [each for each in serve(RULES, env=env).log.splitlines() if "RATEKEEPER_" in each]
    assert "RATEKEEPER_LOGFORMAT has no effect; did you mean RATEKEEPER_LOG_FORMAT?" in warning


def test_a_listing_is_a_table(service):
    run(service, "override set test user=kim --limit api --rate 7/d", check=True)
    header, _, row = run(service, "override list").stdout.splitlines()

    assert header.split()[:2] == ["domain", "limit"] and row.split()[:2] == ["test", "api"]
