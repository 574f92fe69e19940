"""Operators act on the caller that they mean, whether by its values or by its masks."""

import json
import re
import shlex
from functools import partial
from hashlib import blake2b

import httpx
import pytest
import redis

from harness.processes import wait_until
from harness.servers import local_redis
from ratekeeper import Client, Limit
from ratekeeper_server.control.findings import failure
from ratekeeper_server.store import masks
from tests.admin import run
from tests.calls import descriptor, passes

RULES = """
domain: test
accounts: {by: "header:X-Api-Key"}
access: [{deny: [203.0.113.0/24]}, {exempt: [198.51.100.1]}]
limits:
  - name: api
    when: {path: /api}
    per: header:X-Api-Key
    rate: 1/d
    cases: [{when: {plan: pro}, rate: 5/d}]
  - {name: export, when: {path: /export}, per: "header:X-Api-Key", rate: 100/d, burst: 20}
  - {name: login, when: {path: /login}, per: client_ip, rate: 1/d}
  - {name: shown, when: {path: /shown}, per: user, rate: 1/d, show_values: true}
"""
KEY = "header:x-api-key"
# Under the secret `s`, these two values have the same mask.
TWINS = "k39264", "k95552"


def post(service, name, attributes=None, **fields):
    caller = {} if attributes is None else {"domain": "test", "attributes": attributes}
    return httpx.post(f"http://{service.admin}/api/{name}", json=caller | fields, timeout=30).json()


def named(label):
    return dict(word.split("=", 1) for word in shlex.split(label))


def label_of(service, attributes):
    return post(service, "inspect", attributes)["limits"][0]["caller"]


def test_a_mask_from_the_log_works_through_another_instance(serve, redis_url):
    first, second = serve(RULES), serve(RULES)
    assert [passes(first, f"path=/api {KEY}=sesame") for _ in "12"] == [True, False]
    label = wait_until(lambda: re.search(rf"{KEY}=#\w+", first.log))[0]
    assert blake2b(b"sesame", digest_size=4).hexdigest() not in label
    wait_until(lambda: "limits" in post(second, "inspect", named(label)))

    assert "0 of 1" in run(second, f"inspect test {label}").stdout
    assert len(post(second, "reset", named(label))["limits"]) == 2
    assert passes(first, f"path=/api {KEY}=sesame")
    post(second, "override_set", named(label), block=True)
    assert not passes(second, f"path=/export {KEY}=sesame")
    assert passes(second, "path=/export") and passes(second, f"path=/export {KEY}=other")
    assert label_of(second, {KEY: "sesame"}) == label

    with redis.Redis.from_url(redis_url) as db:
        records = db.hvals("rk1{18}:masks")
        assert records and b"sesame" not in b"".join(records) and db.ttl("rk1{18}:masks") > 86_400
        key = db.get("rk1{18}:mask-key")
        db.delete(*db.keys("*:mask*"))
        assert wait_until(lambda: db.get("rk1{18}:mask-key")) == key


def test_a_mask_that_only_an_override_has_leads_to_that_override(service):
    record = {"domain": "test", "attributes": {KEY: "imported"}, "block": True}
    post(service, "override_import", records=[record])
    key = named(post(service, "override_search")["overrides"][0]["caller"])

    assert "cannot be found from its mask" in post(service, "reset", key)["error"]
    assert [each["used"] for each in post(service, "inspect", key)["limits"]] == [None, None]
    caller = {"domain": "test", "attributes": key}
    assert post(service, "override_remove", caller=caller) == {"removed": 2}
    assert "not shown lately" in post(service, "override_set", key, block=True)["error"]


def test_a_mask_that_two_callers_share_acts_on_neither(serve):
    service = serve(RULES, "--secret", "s")
    [label] = {label_of(service, {KEY: each}) for each in TWINS}
    assert "share the mask" in post(service, "override_set", named(label), block=True)["error"]
    assert post(service, "override_search")["total"] == 0


def test_masks_reach_descriptors_and_inline_limits(serve, stack):
    service = serve("{domain: test, descriptors: [{key: user, rate_limit: {rate: 1/d}}]}")
    client = stack.enter_context(Client(service.grpc, domain="app", timeout=10))
    for _ in "12":
        passes(service, "user=kim")
        client.check({"user": "kim"}, limit=Limit("1/d"))

    wait_until(lambda: len(post(service, "overview")["callers"]) == 2)
    for each in post(service, "overview")["callers"]:
        act = partial(post, service, attributes=each["attributes"], domain=each["domain"])
        wait_until(lambda act=act: "limits" in act("inspect"))
        assert "limits" in act("reset")
    for domain in "test", "app":
        [bucket] = post(service, "inspect", {"user": "kim"}, domain=domain)["limits"]
        assert bucket["used"] == 0


def test_a_flood_of_masks_pushes_out_only_its_like(redis_url, db):
    def note(name, is_lasting):
        db.eval(masks.SOURCE, 3, "records", "a", "b", 2, 60, 2, 60, name, "x", int(is_lasting))

    note("logged", True)
    for name in "logged", "1", "2", "3", "4":
        note(name, False)
    assert sorted(db.hkeys("records")) == [b"3", b"4", b"logged"]


@pytest.mark.parametrize("value", ["x" * 300, "Ann Lee", "a\nb", 'it\'s "so"', "#0123abcd", "$(x)"])
def test_any_shown_value_means_itself_when_given_back(service, value):
    request = descriptor("path=/shown", ("user", value))
    assert [passes(service, request) for _ in "12"] == [True, False]

    def is_spent(caller):
        buckets = post(service, "inspect", named(caller["caller"])).get("limits", ())
        return [each["remaining"] for each in buckets] == [0]

    [caller] = wait_until(lambda: list(filter(is_spent, post(service, "overview")["callers"])))
    post(service, "reset", caller["attributes"])
    assert passes(service, request)


def test_a_listed_account_is_reached_by_its_mask(service):
    key = named(post(service, "account_set", {KEY: "k1", "plan": "free"})["account"]["caller"])
    assert post(service, "inspect", {KEY: "k1"})["limits"][0]["size"] == 1
    assert post(service, "account_set", key | {"plan": "pro"})["created"] is False
    assert passes(service, f"path=/api {KEY}=k1")

    assert [each["remaining"] for each in post(service, "inspect", key)["limits"]] == [4, 20]
    assert post(service, "usage", key)["accounts"][0]["limits"][0]["used"] == 1
    caller = {"domain": "test", "attributes": key}
    assert post(service, "account_remove", caller=caller) == {"removed": 1}


def test_a_rate_beneath_a_block_is_printed_as_waiting(service):
    post(service, "override_set", {"user": "kim"}, rate="9/d")

    for command in "override set test user=kim --block --for 1h", "override list":
        printed = run(service, command).stdout
        [waiting] = [line for line in printed.splitlines() if "then rate 9/d" in line]
        assert "waits for the block to end" in waiting and "active" not in waiting
        assert re.search("block .* active", printed)


def test_overrides_that_lie_over_each_other_are_removed_on_their_own(service):
    def terms():
        return [each["terms"] for each in post(service, "override_search")["overrides"]]

    kim = {"user": "kim"}
    post(service, "override_set", kim, rate="9/d")
    post(service, "override_set", kim, exempt=True, until="2100-01-01T00:00Z")
    post(service, "override_set", kim, block=True, duration="1h")
    assert "then exempt" in run(service, "override list --search kim").stdout
    done = run(service, "override remove test user=kim")
    assert done.returncode == 2 and "several overrides" in done.stderr

    run(service, "override remove test user=kim --until", "2100-01-01 00:00:00Z")
    assert terms() == ["block; then rate 9/d"]
    run(service, "override remove test user=kim --only block")
    assert terms() == ["rate 9/d"]


@pytest.mark.parametrize(
    ("attributes", "fields", "message"),
    [
        ({"remote_address": "192.0.2.999"}, {}, "not one address"),
        ({"Client_IP": "192.0.2.999, 192.0.2.1"}, {}, "not one address"),
        ({"X-Api-Key": "k1", "client_ip": "192.0.2.1"}, {}, f"did you mean `{KEY}`"),
        ({"user": "kim"}, {"until": "20277-01-01T00:00"}, "give a time"),
        ({"user": "kim"}, {"duration": "9000000d"}, ""),
    ],
)
def test_a_slip_stores_nothing(service, attributes, fields, message):
    assert message in post(service, "override_set", attributes, block=True, **fields)["error"]
    assert post(service, "override_search")["total"] == 0


def test_answers_say_what_would_surprise(service):
    done = run(service, "inspect test client_ip=203.0.113.9 colour=red")
    assert "denied by the access list" in done.stdout and "no limit reads `colour`" in done.stderr
    assert post(service, "inspect", {"client_ip": "198.51.100.1"})["access"] == "exempt"
    assert label_of(service, {KEY: ""}) == f"{KEY}='' (requests with no {KEY})"
    assert "did you mean" in json.dumps(post(service, "check", {"X-Api-Key": "k1"})["warnings"])
    raised = post(service, "override_set", {KEY: "k1"}, limit="export", rate="900/d")
    assert raised["warnings"] == ["the burst stays at the rule's 20; give a burst to change it"]
    block = partial(post, service, "override_set", {KEY: "k1"}, limit="export", block=True)
    assert block(duration="1h")["warnings"] == []
    [warning] = block()["warnings"]
    assert warning.startswith("rate 900/d for ") and "is deleted" in warning


@pytest.mark.parametrize("value", ["#8c39", "#8C39FD3F", "#8c39fd3f0", "#8c39fd3f,", " #8c39fd3f"])
def test_a_mask_that_was_copied_badly_is_pointed_out(service, value):
    for name, fields in ("inspect", {}), ("override_set", {"block": True}):
        [warning] = post(service, name, {KEY: value}, **fields)["warnings"]
        assert "is taken as a real value" in warning


def test_an_override_says_when_the_access_list_comes_first(service):
    def warnings(address, **terms):
        return post(service, "override_set", {"client_ip": address}, **terms)["warnings"]

    assert "access list says `deny`" in warnings("203.0.113.9", exempt=True)[0]
    assert "access list says `exempt`" in warnings("198.51.100.1", block=True)[0]
    assert warnings("192.0.2.1", block=True) == []


def test_a_full_redis_is_explained_and_a_share_is_called_degraded(serve, tmp_path, stack):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    service = serve(RULES + "on_failure: local", redis=url)
    stack.enter_context(redis.Redis.from_url(url)).config_set("maxmemory", 1)

    for name, fields in ("override_set", {"block": True}), ("account_set", {}):
        error = post(service, name, {KEY: "k1", "plan": "pro"}, **fields)["error"]
        assert "Redis is full" in error and "raise maxmemory" in error and "script" not in error
    done = run(service, f"check test path=/export {KEY}=k1")
    assert "degraded" in done.stdout and "this instance's share" in done.stderr


@pytest.mark.parametrize(
    "error",
    [
        "Redis refused our credentials from /run/token: invalid username-password pair",
        "cannot read credentials in /run/token: Permission denied",
        "there are no credentials in /run/token",
    ],
)
def test_a_bad_file_of_credentials_is_to_be_renewed(error):
    assert failure("connection", error).fix.startswith("renew the file")
