"""Files of accounts, as people and spreadsheets save them."""

import json

import pytest

from tests.accounts import KEY, RULES
from tests.admin import result, run
from tests.docs import code_blocks

ROWS = f"{KEY},org,plan\nk1,Müller,pro\n007,acme,\n"
SPELLINGS = {
    "plain": ROWS,
    "csv utf-8": "\ufeff" + ROWS.replace("\n", "\r\n"),
    "old mac": ROWS.replace("\n", "\r"),
    "semicolons": "sep=;\n" + ROWS.replace(",", ";"),
    "unicode text": ROWS.replace(",", "\t").encode("utf-16"),
    "title and empty cells": "Customers, May\n,,,\n" + ROWS.replace("\n", ",,\n") + ",,,,\n\n",
    "typed": 'Org, X-Api-Key, PLAN\n "Müller", k1, pro\nacme , 007 , \n',
    "json": f'{{"{KEY}": "k1", "org": "Müller", "plan": "pro"}}\n\n'
    f'{{"domain": "saas", "attributes": {{"{KEY}": "007", "org": "acme", "plan": null}}}}',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_same_accounts(service, write, spelling):
    text = SPELLINGS[spelling]
    file = write(text if isinstance(text, bytes) else text.encode(), "accounts")
    assert result(service, "account import", file)["imported"] == 2

    found = [result(service, f"usage saas {KEY}={key}")["accounts"][0] for key in ("k1", "007")]
    assert [each["attributes"] for each in found] == [
        {"org": "Müller", "plan": "pro"},
        {"org": "acme"},
    ]


@pytest.mark.parametrize("language", ["csv", "json"])
def test_the_docs_files_are_read(service, language):
    [text] = code_blocks("docs/accounts.md", language)
    assert result(service, "account import -", input=text)["imported"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS.encode("cp1252"), "line 2: the file is not UTF-8"),
        ("k1,acme,pro\n", f"whose header has a column `{KEY}`"),
        (ROWS + "k3,Acme, Inc,pro\n", "line 4 has 4 cells"),
        (ROWS + "k3\0,acme,pro", "line 4: the caller's header:x-api-key has a line break or"),
        (ROWS + "k3,ac", "line 4 has 2 cells"),
        (ROWS + 'k3,"acme,pro\nk4,acme,pro\n', "line 4 is not CSV"),
        (ROWS + "1.23457E+15,acme,pro\n", "line 4: a spreadsheet has rounded"),
        (ROWS + "k1,Müller,free\n", "line 4: this caller is also on line 2"),
        (f'{KEY},org,billing_day\nk1,"a\nb",1\nk2,c,32\n', "line 4: `billing_day`"),
        (f"{KEY},org,org\nk1,a,b\n", "two columns are `org`"),
        (f"{KEY},,org\nk1,a,b\n", "line 2 has a value in a column that has no name"),
        (f"{KEY},org,domain\nk1,a,acme.test\n", "line 2: the rules have no domain `acme.test`"),
        (f'{{"{KEY}": "k1", "org": "a"}}\n{{"{KEY}": "k2"', "line 2 is not JSON"),
        (f'{{"{KEY}": "k1", "org": ["a"]}}', "line 1: attributes"),
    ],
)
def test_a_bad_line_is_named_and_changes_nothing(service, db, write, text, message):
    done = run(service, "account import", write(text, "accounts"))
    assert (done.returncode, db.dbsize()) == (2, 0) and message in done.stderr


def test_explain_reads_a_sheet_and_an_export(serve, write):
    rules, sheet = write(RULES), write(ROWS, "accounts.csv")
    service = serve(rules, "--secret", "s3")
    run(service, "account import", sheet, check=True)
    export = write(run(service, "account export").stdout, "accounts.jsonl")
    words = f"explain {rules} saas {KEY}=k1 --accounts"

    explained = result(None, words, sheet)
    assert "Müller" in explained["matched"][0]["bucket"]
    assert result(None, words, export, "--secret", "s3") == explained
    assert "give the server's --secret" in run(None, words, export).stderr


def test_replay_reads_accounts(write):
    rules = write(RULES.replace("1,000/month", "2/month"))
    lines = [json.dumps({"time": 1_800_000_000, "key": key}) for key in ["k1", "007"] * 5]
    words = f"replay {rules} --log {write(chr(10).join(lines), 'log')} --map {KEY}=key"

    assert result(None, words)["refused"] == 8
    assert result(None, words, "--accounts", write(ROWS, "accounts.csv"))["refused"] == 3


def test_a_file_without_domains_asks_for_one_if_several_have_accounts(serve):
    service = serve(f"{RULES}\n---\n{RULES.replace('saas', 'other')}")
    error = run(service, "account import -", input=ROWS).stderr
    assert "give `saas` or `other` before the file's name" in error and "line" not in error
