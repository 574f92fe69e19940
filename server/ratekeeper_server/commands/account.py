"""`ratekeeper account`."""

import gc
import json
import re
import shlex
from functools import partial
from typing import Any, BinaryIO, Final
lazy from concurrent.futures import ThreadPoolExecutor

import click

from ratekeeper_server.commands.arguments import pairs_argument
from ratekeeper_server.commands.output import (
    end_removal,
    print_json,
    print_line,
    print_records,
    print_table,
    print_warning,
)
from ratekeeper_server.commands.record_files import send
from ratekeeper_server.commands.remote import (
    EXIT_CODES,
    USUAL_EXITS,
    Mistake,
    Remote,
    asks_server,
    attributes_of,
)
from ratekeeper_server.text import printable, quoted
lazy from ratekeeper_server.commands.account_files import read_accounts, refuse_repeats
lazy from ratekeeper_server.control.billing_days import BillingDays

_CALLS_AT_ONCE: Final = 2


@click.group()
def account() -> None:
    """Store a caller's attributes, such as its organisation and plan, for every instance."""


@account.command("set", epilog=USUAL_EXITS)
@click.argument("domain")
@pairs_argument
@click.option("--replace", is_flag=True, help="Also remove the attributes that are not given.")
@asks_server
def set_account(
    remote: Remote, as_json: bool, domain: str, pairs: tuple[str, ...], replace: bool
) -> None:
    """Make an account, or change some of its attributes. An empty value removes one.

    One of the pairs names the caller, by the attribute in the rules' `accounts: {by: ...}`.

    \b
      ratekeeper account set saas header:x-api-key=k1 org=acme plan=pro billing_day=17
      ratekeeper account set saas header:x-api-key=k1 plan=free
    """
    attributes = attributes_of(pairs)
    answer = remote.call("account_set", domain=domain, attributes=attributes, replace=replace)
    if as_json:
        return print_json(answer)
    print_line("Created a new account." if answer["created"] else "Changed an existing account.")
    print_line()
    _print([answer["account"]])
    for each in answer["warnings"]:
        print_warning(each)


@account.command("list", epilog=USUAL_EXITS)
@click.argument("domain", required=False)
@asks_server
def list_accounts(remote: Remote, as_json: bool, domain: str | None) -> None:
    """List the accounts, with any reason why one has no effect."""
    found = _all(remote, domain)
    print_records("accounts", found, as_json, _print, lambda: remote.call("account_list")["total"])


@account.command(epilog=f"Exits with 0, 1 if there was none, {EXIT_CODES}.")
@click.argument("domain", required=False)
@pairs_argument
@click.option("--id", "ids", multiple=True, metavar="ID", help="As `list` shows it.")
@asks_server
def remove(
    remote: Remote, as_json: bool, domain: str | None, pairs: tuple[str, ...], ids: tuple[str, ...]
) -> None:
    """Remove a caller's account, or those with these ids. What they have used stays counted.

    \b
      ratekeeper account remove saas header:x-api-key=k1
    """
    if not domain and not ids:
        raise click.UsageError("give DOMAIN and the caller's key=value, or --id")
    caller = {"domain": domain, "attributes": attributes_of(pairs)} if domain else None
    answer = remote.call("account_remove", ids=ids, caller=caller)
    end_removal(answer, as_json)


@account.command(epilog=USUAL_EXITS)
@click.argument("domain", required=False)
@asks_server
def export(remote: Remote, as_json: bool, domain: str | None) -> None:
    """Print every account as a line of JSON, for `import`."""
    for each in _all(remote, domain):
        state = each.pop("state")
        if each["scope"]:
            print(json.dumps(each))
        else:
            print_warning(f"left out {each['id']}: {state}")


@account.command("import", epilog=USUAL_EXITS)
@click.argument("domain", nargs=-1, metavar="[DOMAIN]")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Only check the file.")
@asks_server
def import_accounts(
    remote: Remote, as_json: bool, domain: tuple[str, ...], file: BinaryIO, dry_run: bool
) -> None:
    """Add or replace the accounts in FILE, or in standard input for -.

    If a line is bad, nothing changes. DOMAIN is for the lines that name none, and may be left out
    if only one domain has accounts. The file is CSV with a header, such as:

    \b
      header:x-api-key,org,plan
      k1,acme,pro

    Or each line is JSON, from `export` or such as:

    \b
      {"domain": "saas", "attributes": {"header:x-api-key": "k1", "org": "acme", "plan": "pro"}}
    """
    if len(domain) > 1:
        raise click.UsageError("give one FILE, with at most a DOMAIN before it")
    keys, named = remote.call("rules")["accounts"], domain[0] if domain else None
    if not keys:
        raise Mistake('no rule file has accounts; add `accounts: {by: "header:X-Api-Key"}` to one')
    gc.disable()  # Records have no cycles, and looking for some would only take time.
    lines = read_accounts(file, keys, named)
    for number, record in lines if named else []:
        if record["domain"] != named:
            other = quoted(record["domain"])
            raise Mistake(printable(f"line {number}: its `domain` is {other}, not {quoted(named)}"))
    send_lines = partial(send, remote, "account_import", lines, at_once=_CALLS_AT_ONCE)
    answers = send_lines(dry_run=True, billing_days="list")
    ids = [each for answer in answers for each in answer["ids"]]
    refuse_repeats(lines, ids)
    with ThreadPoolExecutor(1) as pool:  # The days are compared while we wait for the server.
        differing = pool.submit(_differing_days, answers)
        if not dry_run:
            answers = send_lines(dry_run=False, billing_days="ignore")
    count, idle = len(set(ids)), sum(answer["without_effect"] for answer in answers)
    warnings = (
        sorted({each for answer in answers for each in answer["warnings"]}) + differing.result()
    )
    if as_json:
        print_json({"imported": count, "without_effect": idle, "warnings": warnings})
    else:
        print_line(f"{'Would import' if dry_run else 'Imported'} {count:,}.")
        for each in warnings:
            print_warning(each)
    if idle:
        print_warning(f"{idle:,} have no effect here; `account list` says why")


def _differing_days(answers: list[dict[str, Any]]) -> list[str]:
    """Return the warnings about billing days, which only all of a file's calls together show."""
    days = BillingDays()
    for answer in answers:
        days.merge(answer["billing_days"])
    return days.warnings()


def _all(remote: Remote, domain: str | None) -> list[dict[str, Any]]:
    found = remote.listed("account_list", "accounts", domain=domain)
    return sorted(found, key=lambda a: (a["domain"], sorted(a["attributes"].items()), a["id"]))


def _word(value: str) -> str:
    """Quote a value as a shell needs it, but leave plain words of any alphabet as they are."""
    return value if re.fullmatch(r"[\w@%+:,./-]+", value) else shlex.quote(value)


def _print(accounts: list[dict[str, Any]]) -> None:
    rows = [
        (
            each["domain"],
            each["caller"],
            " ".join(f"{name}={_word(value)}" for name, value in each["attributes"].items()),
            each["state"],
            each["id"],
        )
        for each in accounts
    ]
    print_table(["domain", "caller", "attributes", "state", "id"], rows)
