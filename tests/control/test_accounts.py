"""Accounts, through the command and real verdicts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_until
from tests.accounts import KEY, RULES, monthly, set_account, spend
from tests.admin import result, run
from tests.docs import code_blocks


def listed(service):
    return result(service, "account list")["accounts"]


def test_the_walk_through_gives_two_keys_one_quota(service):
    for line in code_blocks("docs/accounts.md", "sh")[0].splitlines():
        run(service, line.removeprefix("ratekeeper "), check=True)

    assert monthly(service, "k2") == (1_000_000, 999_999)


def test_a_change_of_plan_keeps_the_other_attributes_and_what_was_used(service):
    run(service, "account set saas header:X-Api-Key=k1 org=acme billing_day=17", check=True)
    spend(service, "k1", 400)
    run(service, f"account set saas {KEY}=k1 plan=pro", check=True)
    assert monthly(service, "k1") == (1_000_000, 999_600)

    run(service, f"account set saas {KEY}=k1 plan=", check=True)
    assert monthly(service, "k1") == (1000, 600)
    run(service, f"account set saas {KEY}=k1 org=other --replace", check=True)
    assert [each["attributes"] for each in listed(service)] == [{"org": "other"}]


def test_set_says_whether_the_account_is_new_and_quotes_its_values(service):
    first = run(service, f"account set saas {KEY}=k1", "org=Acme Inc").stdout
    assert first.startswith("Created") and "org='Acme Inc'" in first
    assert run(service, f"account set saas {KEY}=k1 org=b --replace").stdout.startswith("Changed")


def test_an_upgrade_for_a_mistyped_key_warns_that_the_new_account_has_no_organisation(service):
    assert run(service, f"account set saas {KEY}=k1 org=acme").stderr == ""
    assert run(service, f"account set saas {KEY}=k1 plan=pro").stderr == ""
    assert "new account has no `org`" in run(service, f"account set saas {KEY}=kl plan=pro").stderr


def test_unknown_keys_that_use_up_their_bucket_are_not_blamed_on_the_gateway(serve):
    service = serve(RULES)
    assert not spend(service, "unknown", 10**7).allowed
    wait_until(lambda: f"their {KEY} is unknown" in service.log)
    assert "have the gateway" not in service.log


def test_changes_at_the_same_time_are_all_kept(service):
    names = [f"label{n}" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: set_account(service, "k1", **{name: "x"}), names))

    assert listed(service)[0]["attributes"] == dict.fromkeys(names, "x")


def test_the_key_is_kept_nowhere_and_changes_are_logged(service, db):
    done = run(service, f"account set saas {KEY}=top-secret org=acme paln=pro")
    assert "no rule reads `paln`" in done.stderr
    shown = [run(service, words).stdout for words in ("account export", "usage saas", "doctor")]
    stored = repr([db.hgetall("rk1{18}:accounts"), db.xrange("rk1{18}:account-changes")])
    [caller] = [each["caller"] for each in listed(service)]
    assert (
        result(service, f"inspect saas {KEY}=top-secret --limit daily")["limits"][0]["caller"]
        == caller
    )

    assert result(service, f"account remove saas {KEY}=top-secret") == {"removed": 1}
    assert run(service, f"account remove saas {KEY}=top-secret").returncode == 1
    assert "top-secret" not in done.stdout + "".join(shown) + stored + service.log
    assert "a restart can lose accounts" in shown[2]
    for verb in "set", "removed":
        assert f"{verb} the account {caller} in saas: org=acme paln=pro" in service.log


def test_a_value_that_nearly_matches_gets_a_warning(service):
    text = f"{KEY},plan,billing_day\nk1,Pro,17.0\nk2,pro,\nk3,free,\n"
    warnings = result(service, "account import -", input=text)["warnings"]

    assert warnings == ["`plan=Pro` does not match the rules' `plan=pro`"]
    assert listed(service)[0]["attributes"] == {"billing_day": "17", "plan": "Pro"}


def test_a_key_stands_for_its_organisation_in_overrides_and_resets(service):
    for key in "k1", "k2":
        set_account(service, key, org="acme")
    spend(service, "k2", 5)
    run(service, f"override set saas {KEY}=k1 --limit monthly --rate 70/month", check=True)
    assert monthly(service, "k2") == (70, 65)
    run(service, f"reset saas {KEY}=k1 --limit monthly", check=True)
    assert monthly(service, "k2") == (70, 70)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("set saas org=acme", f"give the caller's {KEY}"),
        (f"set saas {KEY}=k1", "needs an attribute besides"),
        (f"set saas {KEY}=k1 billing_day=32", "billing_day"),
        (f"set saas {KEY}=k1 header:plan=pro", "an end user could send"),
        (f"set saas {KEY}=k1 plan=a plan=b", "given twice"),
        (f"set saas {KEY}=#0123abcd plan=pro", "masked value"),
        (f"set saas {KEY}=k1 org=\udcff", "must be UTF-8"),
        (f"set sass {KEY}=k1 plan=pro", "did you mean `saas`"),
        (f"remove saas {KEY}=k1 plan=pro", "give only its"),
        ("list sass", "did you mean `saas`"),
    ],
)
def test_mistakes_change_nothing(service, db, words, message):
    done = run(service, f"account {words}")
    assert (done.returncode, db.dbsize()) == (2, 0) and message in done.stderr


def test_many_are_imported_exported_and_imported_again(service, db):
    text = f"{KEY},org,plan\n" + "".join(f"k{n},org{n},pro\n" for n in range(1200))
    bad = run(service, "account import -", input=text + ",acme,pro\n")
    assert (bad.returncode, db.dbsize()) == (2, 0) and "line 1202: " in bad.stderr
    assert (result(service, "account import - --dry-run", input=text)["imported"], db.dbsize()) == (
        1200,
        0,
    )

    assert result(service, "account import saas -", input=text)["imported"] == 1200
    assert "imported 200 accounts for saas" in service.log
    exported = run(service, "account export").stdout
    db.flushall()
    look = result(service, f"check saas {KEY}=k1199 --cost 0")
    assert [each["size"] for each in look["limits"]] == [1000, 500]
    run(service, "account import -", input=exported, check=True)
    assert monthly(service, "k1199")[0] == 1_000_000
    assert run(service, "account export").stdout == exported


def test_large_accounts_are_imported_in_smaller_calls(service):
    lines = [json.dumps({KEY: n, "name": "é" * 900}) for n in range(600)]
    assert result(service, "account import -", input="\n".join(lines))["imported"] == 600


def test_one_that_no_longer_fits_is_kept_and_marked(serve, write):
    rules = write(RULES)
    service = serve(rules)
    set_account(service, "k1", org="acme", plan="pro")
    exported = run(service, "account export").stdout
    other = serve(rules, "--secret", "another")
    assert result(other, "account import -", input=exported)["without_effect"] == 1
    assert "with another secret" in listed(other)[0]["state"]

    write(RULES.replace("accounts:", "# accounts:"))
    wait_until(lambda: service.log.count("loaded rules") == 2)
    assert listed(service)[0]["state"] == "its domain has no `accounts`"
    assert "`saas` has no accounts; add" in run(service, f"account set saas {KEY}=k a=b").stderr
