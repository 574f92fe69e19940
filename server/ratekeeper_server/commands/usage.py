"""`ratekeeper usage`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Final

import click

from ratekeeper_server.commands.arguments import pairs_argument
from ratekeeper_server.commands.output import (
    print_csv,
    print_json,
    print_line,
    print_table,
    print_warning,
)
from ratekeeper_server.commands.remote import USUAL_EXITS, Remote, asks_server, attributes_of
from ratekeeper_server.text import listing

_COLUMNS: Final = "limit", "per", "used", "remaining", "size", "resets_at", "state"


@click.command(epilog=USUAL_EXITS)
@click.argument("domain")
@pairs_argument
@click.option("--limit", metavar="NAME", help="Only this limit.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@asks_server
def usage(
    remote: Remote,
    as_json: bool,
    domain: str,
    pairs: tuple[str, ...],
    limit: str | None,
    as_csv: bool,
) -> None:
    """Show what every account has used of each limit, or only one caller's. It spends nothing.

    Accounts that share a bucket, such as the keys of one organisation, each show all of its use.

    \b
      ratekeeper usage saas --limit monthly --csv > usage.csv
      ratekeeper usage saas header:x-api-key=k1
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    asked = {"domain": domain, "attributes": attributes_of(pairs), "limit": limit}
    accounts = remote.listed("usage", "accounts", **asked)
    accounts.sort(key=lambda each: (sorted(each["attributes"].items()), each["id"]))
    if as_json:
        print_json({"accounts": accounts})
    else:
        _print(accounts, as_csv)
    if unknown := [each for account in accounts for each in account["limits"] if each["unknown"]]:
        names = listing(dict.fromkeys(each["name"] for each in unknown))
        print_warning(f"{len(unknown):,} counts in {names} are unknown: {unknown[0]['unknown']}")


def _print(accounts: list[dict[str, Any]], as_csv: bool) -> None:
    names = sorted({name for each in accounts for name in each["attributes"]})
    taken = "caller", "id", *_COLUMNS
    header = [
        "caller",
        *[f"account:{each}" if each in taken else each for each in names],
        *_COLUMNS,
    ]
    rows = list(_rows(accounts, names))
    if as_csv:
        print_csv([*header, "id"], rows)
    elif rows:
        print_table(header, [row[:-1] for row in rows])
    else:
        print_line("No limit is `per` an account's attributes." if accounts else "No accounts.")


def _rows(accounts: list[dict[str, Any]], names: list[str]) -> Iterator[list[object]]:
    for account in accounts:
        who = [account["caller"], *map(account["attributes"].get, names)]
        for each in account["limits"]:
            amounts = [
                _amount(each[key], each["decimals"]) for key in ("used", "remaining", "limit")
            ]
            when = each["resets_at"] and f"{datetime.fromtimestamp(each['resets_at'], UTC):%FT%TZ}"
            per = " ".join(each["per"])
            yield [*who, each["name"], per, *amounts, when, _state(each), account["id"]]


def _amount(value: float | None, decimals: int) -> Decimal | float | None:
    """Return money with all its places, and never with an exponent."""
    return Decimal(f"{value:.{decimals}f}") if decimals and value is not None else value


def _state(limit: dict[str, Any]) -> str:
    states = {
        "unknown": limit["unknown"],
        "exempt": limit["override"] == "exempt",
        "blocked": limit["override"] == "block",
        "overridden": limit["override"] == "rate",
        "banned": limit["banned_for"] and limit["override"] != "block",
        "in shadow": limit["shadow"],
    }
    return ", ".join(name for name, holds in states.items() if holds)
