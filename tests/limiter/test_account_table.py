"""How accounts reach the workers."""

import signal

import redis

from harness.processes import wait_until
from harness.servers import local_redis
from harness.topologies import local_cluster
from ratekeeper_server.limiter.account_record import Account, new_record
from tests.accounts import KEY, post, set_account, spend
from tests.admin import result, run
from tests.calls import error_of
from tests.docs import code_blocks

RULES = """
domain: saas
accounts: {by: "header:X-Api-Key"}
limits:
  - {name: trial, when: {plan: trial}, per: org, rate: 3/d}
  - {name: paid, when: {plan: pro}, per: org, rate: 9/d}
"""
PER_KEY = RULES + f'  - {{name: own, per: "{KEY}", rate: 5/d}}'


def size(service, key):
    return spend(service, key, 0).limit.count


def test_changes_reach_every_instance_and_leave_the_overrides_feed_alone(service, serve, db):
    other = serve(RULES)
    set_account(service, "k1", org="acme", plan="trial")
    wait_until(lambda: size(other, "k1") == 3)
    set_account(service, "k1", plan="pro")
    wait_until(lambda: size(other, "k1") == 9)
    assert size(serve(RULES), "k1") == 9

    assert {key: db.ttl(key) for key in db.scan_iter()} == {
        b"rk1{18}:accounts": -1,
        b"rk1{18}:account-changes": -1,
    }
    run(service, f"account remove saas {KEY}=k1", check=True)
    wait_until(lambda: size(other, "k1") == 0)


def test_a_worker_that_has_stalled_catches_up_from_the_feed(service, serve, db):
    set_account(service, "first", org="acme", plan="pro")
    other = serve(RULES)
    # This is in no feed, so only a worker that read everything again would lose the account.
    db.hdel("rk1{18}:accounts", *db.hkeys("rk1{18}:accounts"))
    other.process.send_signal(signal.SIGSTOP)
    try:
        for first in range(0, 5000, 500):
            accounts = [{KEY: n, "org": n, "plan": "trial"} for n in range(first, first + 500)]
            records = [{"domain": "saas", "attributes": each} for each in accounts]
            post(service, "account_import", records=records)
    finally:
        other.process.send_signal(signal.SIGCONT)

    wait_until(lambda: size(other, "4999") == 3)
    assert [size(other, key) for key in ("0", "2010", "first")] == [3, 3, 9]


def test_a_worker_that_the_feed_has_left_behind_reads_everything(service, serve, db):
    set_account(service, "k1", org="acme", plan="pro")
    other = serve(RULES)
    db.hdel("rk1{18}:accounts", *db.hkeys("rk1{18}:accounts"))
    db.xadd("rk1{18}:account-changes", {"ids": "00" * 16}, maxlen=1, approximate=False)

    wait_until(lambda: size(other, "k1") == 0)


def test_no_verdict_is_given_before_the_accounts_are_known(serve, db):
    db.set("rk1{18}:accounts", "not a hash")
    service = serve(RULES, ready=False)

    assert error_of(spend, service, "k1")
    assert "the accounts cannot be read" in service.log and "ready:" not in service.log
    db.flushall()
    wait_until(lambda: not error_of(spend, service, "k1"))


def test_an_unreadable_record_harms_no_other_and_can_be_removed(service, serve, db):
    set_account(service, "k1", org="acme", plan="pro")
    db.hset("rk1{18}:accounts", "ab" * 16, "junk")
    later = serve(RULES)

    assert size(later, "k1") == 9
    states = [each["state"] for each in result(later, "account list")["accounts"]]
    assert states == ["it cannot be read", "active"]
    assert len(run(later, "account export").stdout.splitlines()) == 1
    assert result(later, "account remove --id", "ab" * 16) == {"removed": 1}


def used_after_two_requests(service):
    set_account(service, "k1", org="acme", plan="trial")
    assert [spend(service, "k1", 2).allowed for _ in range(2)] == [True, False]
    [account] = result(service, "usage saas")["accounts"]
    assert result(service, f"account remove saas {KEY}=k1") == {"removed": 1}
    return [each["used"] for each in account["limits"]]


def test_the_least_acl_is_enough(serve, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    redis.Redis.from_url(url).execute_command(*code_blocks("docs/redis.md", "redis")[0].split())
    service = serve(PER_KEY, redis=url.replace("//", "//ratekeeper:PASSWORD@"))

    assert used_after_two_requests(service) == [2, 2]


def test_accounts_on_a_cluster(serve, stack, tmp_path):
    urls = stack.enter_context(local_cluster(tmp_path))

    assert used_after_two_requests(serve(PER_KEY, redis=urls[0])) == [2, 2]


def test_a_new_record_is_what_its_account_would_store():
    pairs = (b"org", 'Müller "&" Söhne\n'.encode()), (b"plan", b"pro")
    record = new_record("a" * 32, "saas", "0123abcd", "user=#9f2c41d0", pairs, {"b" * 8: "c" * 64})

    account = Account.model_validate_json(record)

    assert (account.record(), account.pairs) == (record, pairs)
    assert account.model_fields_set == set(Account.model_fields)
