"""`doctor`, the dashboard's overview and the metrics say what is wrong, and how to fix it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version

import httpx
import pytest
import redis

from harness.managed import ManagedProxy
from harness.processes import free_port, wait_until
from harness.servers import local_redis
from harness.topologies import local_cluster
from tests.admin import run
from tests.calls import check, check_many, check_request, counters_in, metric, samples
from tests.requirements import first_release

RULES = """
domain: test
limits:
  - {name: daily, per: user, rate: 5/d}
"""
LOCAL = RULES.replace("5/d", "5/d, on_failure: local")


@pytest.fixture
def own_redis(stack, tmp_path):
    """Gives the URL and a client of a Redis that a test may spoil."""
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    return url, stack.enter_context(redis.Redis.from_url(url))


def overview(service):
    return httpx.post(f"http://{service.admin}/api/overview", json={}).json()


def shown(service):
    return "\n".join(each["finding"] for each in overview(service)["findings"])


def doctor(service, *more, code=1):
    done = run(service, "doctor", *more)
    assert (done.returncode, done.stderr) == (code, ""), done.stdout
    return " ".join(done.stdout.split())


def doctors(*calls, code=1):
    """Run several at once, since each spends most of its time waiting for reports."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda call: doctor(*call, code=code), calls))


def test_the_trial_writes_on_every_shard_and_is_in_no_metric(serve, stack, tmp_path):
    urls = stack.enter_context(local_cluster(tmp_path / "cluster"))
    shards = [stack.enter_context(redis.Redis.from_url(url)) for url in urls]
    service = serve(RULES, redis=urls[0])

    def counted():
        found = samples(f"{service.http}/metrics")
        return [each for each in found if each.name.endswith(("_total", "_count"))]

    def writes():
        return [each.info("commandstats").get("cmdstat_set", {}).get("calls", 0) for each in shards]

    wait_until(lambda: any(each.keys("*:mask-key") for each in shards))
    for each in shards:
        each.config_resetstat()
    before = counted()
    assert shown(service) == "" and not any(writes())
    assert "decision ok" in doctor(service, code=0)
    assert all(writes()) and counted() == before
    wait_until(lambda: not any(map(counters_in, shards)))

    shards[-1].config_set("min-replicas-to-write", 1)
    assert f"the shard at {urls[-1].removeprefix('redis://')}" in doctor(None, "--redis", urls[0])


@pytest.mark.parametrize(
    ("command", "cause", "fix"),
    [
        ("CONFIG SET maxmemory 1", "Redis is full", "raise maxmemory"),
        ("CONFIG SET min-replicas-to-write 1", "fewer replicas", "min-replicas-to-write 0"),
        ("REPLICAOF 127.0.0.1 {unused}", "Redis is read-only", "at the primary"),
        ("CONFIG SET requirepass changed", "refuses the password", "user and password"),
    ],
)
def test_a_redis_that_takes_no_decisions_is_named(serve, own_redis, command, cause, fix):
    url, client = own_redis
    service = serve(RULES, redis=url)
    client.execute_command(*command.format(unused=free_port()).split())
    client.client_kill_filter(_type="normal")

    wait_until(lambda: cause in shown(service))
    for text in doctors([service], [None, "--redis", url]):
        assert cause in text and fix in text and "decision ok" not in text


def test_the_overview_warns_of_a_nearly_full_redis_as_doctor_does(serve, own_redis):
    url, client = own_redis
    service = serve(RULES, redis=url)
    client.setrange("filler", 20_000_000, "x")
    assert shown(service) == ""

    client.config_set("maxmemory", int(client.info("memory")["used_memory"] / 0.85))
    assert "in use; from 75%" in shown(service)
    assert doctor(service, code=0).count("in use; from 75%") == 1


def test_a_rented_redis_is_examined_as_far_as_it_allows(serve, redis_url, stack):
    proxy, telling = (stack.enter_context(closing(ManagedProxy(redis_url))) for _ in "12")
    for each, info in (proxy, b"uptime_in_days:1\r\n"), (telling, b"used_memory:8388608\r\n"):
        each.needs_keys, each.unknown, each.info = True, (b"CONFIG", b"TIME"), info
    service = serve(RULES, redis=proxy.url)

    text, sized = doctors([service], [None, "--redis", telling.url, "--redis-memory", "10"], code=0)
    for words in "decision ok", "ACL ok", "does not tell its use", "does not tell its policy":
        assert words in text
    assert "memory warning 8.0 MB of 10.0 MB (80%) in use; from 75%" in sized

    proxy.script_error = b"CROSSSLOT Keys in request don't hash to the same slot"
    wait_until(lambda: "several shards behind one address" in shown(service))


def test_a_failed_reload_is_a_problem_until_the_file_is_mended(serve, write):
    path = write(RULES)
    alone = [serve(path, "--name", "alpha", "--workers", n, "--prefix", n) for n in "12"]
    write(RULES.replace("5/d", "often"))
    wait_until(lambda: all(metric(each, "rules_stale") for each in alone))

    for text in doctors(*([each] for each in alone)):
        assert "a reload failed on alpha" in text and "rules ok" not in text
        assert text.count(f"{path}:4: ") == 1 and "often" in text
    write(RULES)
    wait_until(lambda: not any(map(shown, alone)))


def test_without_redis_an_instance_tells_what_all_its_workers_know(serve, proxy):
    service = serve(LOCAL, "--name", "alpha", "--workers", "2", redis=proxy.url)
    serve(LOCAL, "--name", "beta")
    wait_until(lambda: len(overview(service)["instances"]) == 2)
    proxy.close()
    for user in range(20):  # Each has a connection of its own, so they reach both workers.
        body = {"domain": "test", "attributes": [{"name": "user", "value": str(user)}]}
        httpx.post(f"{service.http}/ratekeeper.v1.Limiter/Check", json=body).raise_for_status()

    wait_until(lambda: "the standby judged 20 of them" in shown(service))
    text = doctor(service)
    assert "Redis is away, so `on_failure` decides on alpha" in text
    assert "use in 20 of the buckets on alpha is not yet added" in text
    assert metric(service, "unsent_buckets") == 20
    wait_until(lambda: "nothing can be heard of beta" in shown(service))


def test_another_instances_failures_are_a_problem(serve, own_redis):
    url, client = own_redis
    client.execute_command("ACL SETUSER other on >secret ~* &* +@all")
    asked = serve(RULES, redis=url)
    other_url = url.replace("//", "//other:secret@")
    other = serve(RULES, "--name", "beta", redis=other_url)
    client.execute_command("ACL SETUSER other -evalsha")
    body = {"domain": "test"}
    assert httpx.post(f"{other.http}/ratekeeper.v1.Limiter/Check", json=body).status_code == 503

    text = doctor(asked)
    assert "decision ok" in text and "1 request got no verdict on beta in the last 10 s" in text


def test_a_closed_limit_is_named_with_the_fill(serve, own_redis):
    url, client = own_redis
    service = serve(RULES, "--redis-memory", "3", redis=url)
    for start in range(0, 20_000, 1000):
        check_many(service, [check_request(f"user={n}") for n in range(start, start + 1000)])

    wait_until(lambda: "came from new callers of a closed limit" in shown(service))
    assert "of 3.0 MB (" in shown(service) and "share: test/daily" in shown(service)
    found = {each.name: each for each in samples(f"{service.http}/metrics")}
    closed = found["ratekeeper_limit_closed"]
    assert (closed.labels, closed.value) == ({"domain": "test", "limit": "daily"}, 1)
    assert metric(service, "redis_used_bytes") > 0.7 * metric(service, "redis_cap_bytes") > 0
    client.flushall()
    wait_until(lambda: metric(service, "limit_closed") == 0)


def test_a_missing_standby_is_a_problem_once_a_limit_needs_it(serve, write, tmp_path):
    write("#!/bin/sh\necho v=8\nexit 1\n", "bin/valkey-server").chmod(0o755)  # It cannot start.
    service = serve(RULES, "--name", "alpha", env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})
    assert shown(service) == ""

    write(LOCAL)
    wait_until(lambda: "the standby is missing on alpha" in shown(service))
    assert (metric(service, "standby_needed"), metric(service, "standby_up")) == (1, 0)


def test_the_first_release_and_ours_read_each_others_reports(serve, tmp_path):
    old = serve(RULES, "--name", "old", env=first_release(tmp_path))
    new = serve(RULES, "--name", "new")
    assert check(old, "user=kim").allowed and check(new, "user=kim").allowed

    ours, theirs = doctors([new], [old], code=0)
    assert "on new, old; a failed reload on old would show only" in ours and "on new, old" in theirs
    versions = [each["version"] for each in overview(new)["instances"]]
    assert versions == [version("ratekeeper"), "0.1.0"] and "Ratekeeper 0.1.0 on" in ours
    for service in old, new:
        assert [each["name"] for each in overview(service)["instances"]] == ["new", "old"]

    def total(count_in, service):
        return sum(map(count_in, overview(service)["seconds"]))

    wait_until(lambda: total(lambda second: second["allowed"], new) == 2)
    assert total(lambda second: second.get("by_decisions", 0), new) == 1
    wait_until(lambda: total(lambda second: sum(e["allowed"] for e in second["limits"]), old) == 2)


@pytest.mark.parametrize(
    ("rule", "method", "missed"),
    [
        ("per: user", "GET", []),
        ("per: user", "OPTIONS", ["For"]),
        ("per: client_ip", "GET", ["For"]),
        ("per: 'query:key'", "GET", ["Uri"]),
        ("per: client_ip, when: {path: /login}", "GET", ["For", "Uri"]),
    ],
)
def test_a_missing_forwarded_header_is_a_warning_only_if_rules_need_it(serve, rule, method, missed):
    service = serve(f"domain: test\nlimits: [{{name: api, rate: 5/d, {rule}}}]")
    httpx.get(f"{service.http}/check/test", headers={"X-Forwarded-Method": method})
    httpx.get(f"{service.http}/check/tset")  # Its notice comes last.

    wait_until(lambda: "`tset`" in shown(service))
    text = shown(service)
    assert [each for each in ("For", "Uri") if f"without X-Forwarded-{each}" in text] == missed
