"""`ratekeeper usage`, against counts that real requests have made."""

import csv
import io
import json
from datetime import datetime

import pytest

from harness.processes import wait_until
from tests.accounts import KEY, RULES, set_account, spend
from tests.admin import result, run


def rows(service, words=""):
    printed = run(service, f"usage saas --csv {words}", check=True).stdout
    return list(csv.DictReader(io.StringIO(printed)))


def counts(service, words=""):
    found = rows(service, words)
    return [(each["limit"], each["used"], each["size"], each["state"]) for each in found]


def test_every_account_has_its_shared_and_its_own_counts(service):
    for key, cost in ("k1", 3), ("k2", 4):
        set_account(service, key, org="acme", plan="pro", billing_day=17, team=key)
        spend(service, key, cost)

    found = rows(service)
    assert [[each[n] for n in ("team", "limit", "per", "used", "remaining")] for each in found] == [
        ["k1", "monthly", "org", "7", "999993"],
        ["k1", "daily", KEY, "3", "497"],
        ["k2", "monthly", "org", "7", "999993"],
        ["k2", "daily", KEY, "4", "496"],
    ]
    assert f"{datetime.fromisoformat(found[0]['resets_at']):%d %H}" in ("17 00", "16 23")
    assert counts(service, f"{KEY}=k2 --limit daily") == [("daily", "4", "500", "")]
    assert "999,993" in run(service, "usage saas").stdout


def test_use_past_the_limit_shows_after_a_downgrade(service):
    for key in "k1", "k2", "k3":
        set_account(service, key, org="acme", plan="pro")
        spend(service, key, 500)
    set_account(service, "k1", plan="free")

    [account] = result(service, f"usage saas {KEY}=k1 --limit monthly")["accounts"]
    assert [account["limits"][0][each] for each in ("used", "remaining", "limit")] == [
        1500,
        0,
        1000,
    ]


def test_overrides_show_for_a_key_that_is_not_stored(service):
    set_account(service, "k1", org="acme")
    spend(service, "k1", 2)
    run(service, f"override set saas {KEY}=k1 --limit daily --rate 900/day", check=True)
    run(service, "override set saas org=acme --exempt", check=True)

    assert counts(service) == [("monthly", "", "", "exempt"), ("daily", "2", "900", "overridden")]


def test_a_name_stays_text(service):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'Müller; "=1", x', "\x1b[2J"]
    for number, name in enumerate(names):
        set_account(service, f"k{number}", a=number, org=name, used="x", **{"=b": "x"})

    found = rows(service, "--limit monthly")
    assert [each["org"] for each in found] == [
        *("'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "\\t=1", 'Müller; "=1", x', "\\x1b[2J")
    ]
    assert (found[0]["'=b"], found[0]["account:used"], found[0]["used"]) == ("x", "x", "0")
    assert "\x1b" not in run(service, "usage saas").stdout + run(service, "account list").stdout
    assert [
        each["attributes"]["org"] for each in result(service, "usage saas")["accounts"]
    ] == names


def test_a_count_is_unknown_after_its_limit_has_changed(serve, write):
    service = serve(RULES)
    set_account(service, "k1", org="acme")
    spend(service, "k1", 2)
    added = f'  - {{name: new, per: [org, "{KEY}"], rate: 9/day}}\n'
    write(RULES.replace("500/day", "600/day, ignore_case: false") + added)
    wait_until(lambda: service.log.count("loaded rules") == 2)
    run(service, "reset saas --limit monthly --everyone", check=True)
    spend(service, "k1", 1)

    monthly, daily, new = counts(service)
    assert (monthly[1], daily[2:], new) == ("1", ("600", ""), ("new", "", "", "unknown"))
    assert "1 counts in new are unknown" in run(service, "usage saas").stderr
    assert counts(service, f"{KEY}=k1 --limit new") == [("new", "1", "9", "")]
    set_account(service, "k1")
    assert counts(service, "--limit new") == [("new", "1", "9", "")]

    run(service, "reset saas --limit new --everyone", check=True)
    spend(service, "k1", 3)
    assert counts(service, "--limit new") == [("new", "", "", "unknown")]


def test_conditions_on_the_key_are_remembered(serve):
    limits = [
        {"name": "tests", "when": {KEY: "test_*"}, "per": "org", "rate": "5/d"},
        {
            "name": "all",
            "per": KEY,
            "rate": "7/d",
            "cases": [{"when": {KEY: "live_*"}, "rate": "70/d"}],
        },
    ]
    service = serve(json.dumps({"domain": "saas", "accounts": {"by": KEY}, "limits": limits}))
    for key, cost in ("live_1", 1), ("test_1", 2):
        set_account(service, key, org=key)
        spend(service, key, cost)

    assert sorted(counts(service)) == [
        ("all", "1", "70", ""),
        ("all", "2", "7", ""),
        ("tests", "2", "5", ""),
    ]


def test_money_keeps_its_places(serve):
    limit = "{name: spend, per: org, rate: 25.50/day, algorithm: fixed_window, decimals: 6}"
    service = serve(f'{{domain: saas, accounts: {{by: "{KEY}"}}, limits: [{limit}]}}')
    set_account(service, "k1", org="acme")
    spend(service, "k1", 2)

    assert counts(service) == [("spend", "2.000000", "25.500000", "")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("saas --limit montly", "did you mean `monthly`"),
        (f"saas {KEY}=nobody", "has no account"),
        ("saas --csv --json", "not both"),
    ],
)
def test_mistakes_are_named(service, words, message):
    done = run(service, f"usage {words}")
    assert done.returncode == 2 and message in done.stderr
