"""Imports and the doctor name the accounts that share a counter but not a billing day."""

import pytest

from tests.accounts import KEY, RULES, post, set_account
from tests.admin import result, run

HEADER = f"{KEY},org,billing_day\n"
WARNING = (
    "accounts that share a counter of `saas/monthly` have different billing days, and so can get "
    "more than one quota a month: "
)


def import_warnings(service, text, *options):
    return result(service, "account import -", *options, input=text)["warnings"]


def diagnosed(service):
    findings = post(service, "doctor")["findings"]
    return [each["finding"] for each in findings if each["check"] == "billing days"]


def test_keys_that_are_far_apart_in_a_file_are_compared(service):
    between = "".join(f"k{n},org{n // 2},{n // 2 % 31 + 1}\n" for n in range(1200))
    text = f"{HEADER}a,acme,17\nb,acme,3\nc,initech,5\n{between}d,acme,9\ne,initech,\n"
    expected = [WARNING + "`org=acme` (3, 9, 17), `org=initech` (1, 5)"]

    assert (import_warnings(service, text, "--dry-run"), diagnosed(service)) == (expected, [])
    assert (import_warnings(service, text), diagnosed(service)) == (expected, expected)
    assert import_warnings(service, run(service, "account export").stdout) == expected


def test_other_spellings_of_a_day_and_keys_without_an_organisation_agree(service):
    text = HEADER + "a,acme,7\nb,acme,07\nc,acme,7.0\nd,initech,1\ne,initech,\nf,,3\ng,,4\n"

    assert import_warnings(service, text) == diagnosed(service) == []


def test_only_the_first_few_are_named(service):
    text = HEADER + "".join(f"k{n},o{n // 2:03},{n % 2 + 1}\n" for n in range(1200))
    named = ", ".join(f"`org=o00{n}` (1, 2)" for n in range(5))

    assert (
        import_warnings(service, text) == diagnosed(service) == [f"{WARNING}{named} and 595 more"]
    )


def test_the_api_warns_or_lists_the_days_of_one_call(service):
    records = [
        {"domain": "saas", "attributes": {KEY: key, "org": "acme", "billing_day": day}}
        for key, day in [("a", 9), ("a", 3), ("b", 17)]
    ]
    warned = post(service, "account_import", records=records)
    listed = post(service, "account_import", records=records, billing_days="list")

    assert warned["warnings"] == [WARNING + "`org=acme` (3, 17)"]
    assert listed["warnings"] == []
    assert listed["billing_days"] == {"saas/monthly": {"org=acme": [3, 17]}}


def test_the_doctor_warns_until_the_days_agree(service, db):
    set_account(service, "a", org="acme", billing_day=3)
    set_account(service, "b", org="acme", billing_day=17)
    db.hset("rk1{18}:accounts", "0" * 32, "unreadable")
    assert "`org=acme` (3, 17)" in run(service, "doctor").stdout

    set_account(service, "b", billing_day=3)
    assert diagnosed(service) == []


@pytest.mark.parametrize(
    ("per", "named"),
    [
        ("per: org", None),
        ("per: org\n    ignore_case: true", "`org=acme` (3, 17)"),
        (f"per: [org, '{KEY}']\n    ignore_case: true", None),
        ("per: [org, path]\n    ignore_case: true", "`org=acme` (3, 17)"),
        ("shadow: false", "everyone (3, 17)"),
    ],
)
def test_the_limit_says_who_shares_a_counter(serve, per, named):
    service = serve(RULES.replace("per: org", per))
    warnings = import_warnings(service, HEADER + "a,acme,3\nb,Acme,17\n")

    assert [each for each in warnings if "billing days" in each] == (
        [WARNING + named] if named else []
    )
