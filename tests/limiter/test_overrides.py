"""Overrides, through the command and real verdicts."""

import json

import pytest
import redis
from redis.crc import key_slot

from harness.processes import wait_until
from harness.topologies import local_cluster
from tests.admin import result, run
from tests.calls import (
    ask,
    at_once,
    check,
    check_many,
    check_request,
    descriptor,
    error_of,
    passes,
    settle,
)

RULES = """
domain: test
limits:
  - {name: api, when: {path: /api}, per: user, rate: 10/d}
  - {name: search, when: {path: /search}, per: user, rate: 4/d, algorithm: sliding_log}
  - {name: exports, when: {path: /export}, per: user, concurrency: 1}
---
domain: tree
descriptors: [{key: user, rate_limit: {unit: day, requests_per_unit: 1}}]
"""


def admitted(service, attributes, tries=60):
    return sum(each.allowed for each in at_once(service, tries, attributes, hold=True))


def listed(service):
    return result(service, "override list")["overrides"]


def test_a_rate_reaches_every_instance_and_applies_to_what_is_used(service, serve, db):
    other = serve(RULES)
    assert admitted(other, "path=/api user=acme-secret") == 10
    run(service, "override set test user=acme-secret --limit api --rate 25/d", check=True)
    run(service, "override set test user=acme-secret --concurrency 3", check=True)

    wait_until(lambda: check(other, "path=/export user=acme-secret").limit.count == 3)
    assert admitted(other, "path=/api user=acme-secret") == 15
    assert admitted(serve(RULES), "path=/export user=acme-secret") == 3
    assert admitted(other, "path=/api user=someone") == 10
    assert "set rate 25/d for user=#" in service.log
    assert "secret" not in service.log + repr(db.hgetall("rk1{18}:overrides")) + repr(listed(other))
    assert db.ttl("rk1{18}:overrides") == -1
    assert "a restart can lose overrides" in run(other, "doctor").stdout


def test_exempt_and_block_leave_the_count_alone(service):
    check(service, "path=/api user=kim", cost=7)
    run(service, "override set test user=kim --exempt", check=True)
    assert [
        admitted(service, f"path=/{path} user=kim") for path in ("api", "search", "export")
    ] == [60] * 3
    run(service, "override set test user=kim --block", check=True)
    assert [
        admitted(service, f"path=/{path} user=kim") for path in ("api", "search", "export")
    ] == [0] * 3
    assert {each["override"] for each in result(service, "inspect test user=kim")["limits"]} == {
        "block"
    }

    assert result(service, "override remove test user=kim") == {"removed": 3}
    assert admitted(service, "path=/api user=kim") == 3
    assert run(service, "override remove test user=kim").returncode == 1


def test_envoy_hears_of_a_descriptors_override(service):
    run(service, "override set tree user=kim --rate 3/d", check=True)
    assert ask(service, "user=kim", domain="tree").statuses[0].current_limit.requests_per_unit == 3
    assert [passes(service, "user=kim", domain="tree") for _ in range(3)] == [True, True, False]
    run(service, "override set tree user=lee --block", check=True)
    assert not passes(service, descriptor("user=lee", cost=0), domain="tree")


def test_one_that_has_ended_has_no_effect_and_goes(service, db):
    run(service, "override set test user=kim --limit api --block --for 2s", check=True)
    run(
        service,
        "override set test user=lee --limit api --block --until 2200-01-01T00:00",
        check=True,
    )
    assert not check(service, "path=/api user=lee").allowed

    wait_until(lambda: db.hlen("rk1{18}:overrides") == 1)
    assert check(service, "path=/api user=kim").allowed
    assert "2200-01-01 00:00:00Z" in run(service, "override list").stdout


def test_one_whose_limit_has_changed_is_kept_and_marked(serve, write):
    service = serve(RULES)
    for terms in "--limit api --rate 9/d", "--limit search --rate 9/d", "--concurrency 9":
        run(service, f"override set test user=kim {terms}", check=True)
    changed = RULES.replace("name: api", "name: v2").replace("concurrency: 1", "rate: 2/d")
    write(changed.replace("per: user, rate: 4", "per: team, rate: 4"))
    wait_until(lambda: service.log.count("loaded rules") == 2)

    assert [each["state"] for each in listed(service)] == [
        "its limit has gone",
        "it does not fit: this limit takes a rate",
        "it was made for another `per`, or with another secret",
    ]
    assert admitted(service, "path=/export user=kim") == 2
    assert result(service, "override remove --id", listed(service)[1]["id"]) == {"removed": 1}
    write(RULES)
    wait_until(lambda: check(service, "path=/api user=kim").limit.count == 9)


def test_many_are_imported_exported_and_imported_again(service, serve, db):
    records = [
        {
            "domain": "test",
            "attributes": {"user": n},
            "limit": "api",
            "rate": f"{n + 20}/d",
            "note": "é\x1b[2J",
        }
        for n in range(1200)
    ]
    typed = "\ufeff" + "\r\n".join(map(json.dumps, records)) + "\r\n\r\n"
    bad = run(service, "override import -", input=typed + '{"domain": "test", "rate": "1/d"}')
    assert (bad.returncode, listed(service)) == (2, []) and "line 1202: " in bad.stderr

    assert result(service, "override import -", input=typed)["imported"] == 1200
    assert "\x1b" not in run(service, "override list").stdout
    exported = run(service, "override export").stdout
    db.flushall()
    wait_until(lambda: check(service, "path=/api user=7").limit.count == 10)
    run(service, "override import -", input=exported, check=True)

    checks = [check_request(f"path=/api user={n}") for n in range(200, 1200)]
    for each in service, serve(RULES):
        assert [d.limit.count for d in check_many(each, checks)] == list(range(220, 1220))
    assert run(service, "override export").stdout == exported


def test_a_stored_record_of_format_1_applies(serve, db):
    name = "0d5ee00a10d012c6732668740139d401"
    record = {"rate": "7/d", "id": name, "domain": "test", "limit": "api", "scope": "1975f6e0"}
    db.hset("rk1{18}:overrides", name, json.dumps(record | {"caller": "user=#"}))
    service = serve(RULES)

    assert admitted(service, "path=/api user=kim") == 7
    assert listed(service)[0]["state"] == "active"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("--rate 5/m", "say which limit to change: api or search"),
        ("--limit api", "exactly one of"),
        ("--limit api --block --exempt", "exactly one of"),
        ("--limit api --rate 5/fortnight", "unknown unit"),
        ("--limit exports --rate 5/m", "takes a concurrency"),
        ("--limit search --rate 5/m --burst 2", "does not apply to sliding_log"),
        ("--block --until 2001-01-01", "has passed"),
        ("--block --for soon", "unknown unit"),
    ],
)
def test_mistakes_change_nothing(service, db, terms, message):
    done = run(service, f"override set test user=kim {terms}")
    assert (done.returncode, db.dbsize()) == (2, 0) and message in done.stderr


@pytest.mark.parametrize(
    ("settings", "terms", "at_once"),
    [
        ("rate: 1000/h, burst: 5", "--rate 50/h", 5),
        ("rate: 1000/h, burst: 5", "--rate 2/h", 2),
        ("rate: 1000/h, burst: 5", "--rate 50/h --burst 9", 9),
        ("rate: 1/h, algorithm: leaky_bucket, burst: 3", "--rate 2/h", 4),
        ("rate: 0/h, algorithm: leaky_bucket", "--rate 2/h", 1),
    ],
)
def test_what_becomes_of_the_burst(serve, settings, terms, at_once):
    service = serve(f"{{domain: test, limits: [{{name: a, per: user, {settings}}}]}}")
    run(service, f"override set test user=kim {terms}", check=True)

    assert admitted(service, "user=kim") == at_once


def test_an_exempt_quota_has_room(serve):
    quota = "quota_mode: true, rate_limit: {unit: day, requests_per_unit: 1}"
    service = serve(f"{{domain: test, descriptors: [{{key: a, {quota}}}, {{key: b, {quota}}}]}}")
    run(service, "override set test a=kim --exempt", check=True)

    assert all(passes(service, "a=kim", "b=kim") for _ in range(3))


def test_nothing_is_refunded_that_was_not_taken(service):
    run(service, "override set test user=kim --exempt", check=True)
    receipt = check(service, "path=/api user=kim", cost=10, estimate=True).receipt
    run(service, "override remove test user=kim", check=True)
    assert admitted(service, "path=/api user=kim") == 10

    assert settle(service, receipt, 0) and admitted(service, "path=/api user=kim") == 0


def test_an_unreadable_record_harms_no_other_and_can_be_removed(service, serve, db):
    run(service, "override set test user=kim --limit api --block", check=True)
    db.hset("rk1{18}:overrides", "ab" * 16, "junk")
    later = serve(RULES)

    assert not check(later, "path=/api user=kim").allowed
    assert [each["state"] for each in listed(later)] == ["it cannot be read", "active"]
    assert result(later, "override remove --id", "ab" * 16) == {"removed": 1}


def test_no_verdict_is_given_before_the_overrides_are_known(serve, db):
    db.set("rk1{18}:overrides", "not a hash")
    service = serve(RULES, ready=False)

    assert error_of(check, service, "path=/api user=kim")
    assert "the overrides cannot be read" in service.log
    db.flushall()
    wait_until(lambda: not error_of(check, service, "path=/api user=kim"))


def test_overrides_on_a_cluster_that_is_migrating_and_lacks_a_shard(serve, stack, tmp_path):
    urls = stack.enter_context(local_cluster(tmp_path))
    source, target, last = (redis.Redis.from_url(url, protocol=2) for url in urls)
    run(serve(RULES, redis=urls[0]), "override set test user=kim --block", check=True)
    slot = key_slot(b"18")
    target.execute_command(
        "CLUSTER SETSLOT", slot, "IMPORTING", source.execute_command("CLUSTER MYID")
    )
    source.execute_command(
        "CLUSTER SETSLOT", slot, "MIGRATING", target.execute_command("CLUSTER MYID")
    )
    source.migrate("127.0.0.1", urls[1].rpartition(":")[2], source.keys("*:*"), 0, 5000)
    last.config_set("maxmemory", 1)

    later = serve(RULES, redis=urls[0], ready=False)
    wait_until(lambda: not error_of(check, later, "path=/api user=kim"))
    assert not check(later, "path=/api user=kim").allowed
    assert len(listed(later)) == 3


def test_an_older_override_returns_after_a_shorter_one(service, db):
    caller = "override set test user=kim --limit api"
    run(service, f"{caller} --rate 30/d --note contract", check=True)
    run(service, f"{caller} --exempt --for 1h", check=True)
    [made] = result(service, f"{caller} --block --for 1s")["overrides"]
    assert made["terms"] == "block; then exempt; then rate 30/d"

    wait_until(lambda: b"block" not in db.hget("rk1{18}:overrides", made["id"]))
    assert admitted(service, "path=/api user=kim") == 60
    exported = run(service, "override export").stdout
    db.flushall()
    run(service, "override import -", input=exported, check=True)
    assert [(each["terms"], each["then"][0]["note"]) for each in listed(service)] == [
        ("exempt; then rate 30/d", "contract")
    ]
    assert result(service, f"{caller} --rate 5/d")["overrides"][0]["terms"] == "rate 5/d"


def test_a_new_rate_lifts_a_ban(serve):
    service = serve("{domain: test, limits: [{name: a, per: user, rate: 2/d, block_for: 1h}]}")
    assert admitted(service, "user=kim") == 2
    run(service, "override set test user=kim --rate 5/d", check=True)

    assert admitted(service, "user=kim") == 3


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_log", "sliding_window"]
)
def test_an_override_forgives_nothing_and_a_reset_clears_all(serve, db, algorithm):
    limit = f"{{name: a, per: user, rate: 20/month, algorithm: {algorithm}}}"
    service = serve(f"{{domain: test, limits: [{limit}]}}")
    assert admitted(service, "user=kim") == 20
    run(service, "override set test user=kim --rate 100/s --for 1s", check=True)
    assert check(service, "user=kim").allowed
    wait_until(lambda: not db.hlen("rk1{18}:overrides"))
    assert admitted(service, "user=kim") == 0

    run(service, "override set test user=kim --rate 3/d", check=True)
    admitted(service, "user=kim")
    run(service, "reset test user=kim", check=True)
    assert admitted(service, "user=kim") == 3


def test_a_block_says_when_it_ends(service):
    run(service, "override set test user=kim --limit api --block --for 100s", check=True)
    decision = check(service, "path=/api user=kim")
    status = ask(service, "path=/api user=kim").statuses[0]

    assert decision.reason == decision.BANNED and 50_000 < decision.retry_after_ms <= 100_000
    assert 50 < status.duration_until_reset.seconds <= 100
    assert 50 < result(service, "check test path=/api user=kim")["retry_after"] <= 100


def test_a_reset_also_clears_what_a_removed_override_counted(service):
    override = "override set test user=kim --limit search --rate 20/h"
    run(service, override, check=True)
    assert admitted(service, "path=/search user=kim") == 20
    for command in "override remove test user=kim", "reset test user=kim", override:
        run(service, command, check=True)

    assert admitted(service, "path=/search user=kim") == 20


def test_an_imported_rate_lifts_a_ban_too(serve):
    service = serve("{domain: test, limits: [{name: a, per: user, rate: 2/d, block_for: 1h}]}")
    admitted(service, "user=kim")
    line = json.dumps({"domain": "test", "attributes": {"user": "kim"}, "rate": "5/d"})
    run(service, "override import -", input=line, check=True)

    assert admitted(service, "user=kim") == 3
