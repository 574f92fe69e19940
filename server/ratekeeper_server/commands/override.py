"""`ratekeeper override`."""

import json
from typing import Any, BinaryIO, Final

import click

from ratekeeper_server.commands.arguments import pairs_argument
from ratekeeper_server.commands.output import (
    end_removal,
    print_json,
    print_line,
    print_records,
    print_table,
    print_warning,
    print_warnings,
    time_text,
)
from ratekeeper_server.commands.record_files import json_lines, read_text, send
from ratekeeper_server.commands.remote import (
    EXIT_CODES,
    USUAL_EXITS,
    Remote,
    asks_server,
    attributes_of,
)
from ratekeeper_server.settings import parse_time

_KINDS: Final = "rate", "concurrency", "exempt", "block"


@click.group()
def override() -> None:
    """Give one caller another rate, exempt it or block it, on every instance."""


@override.command("set", epilog=USUAL_EXITS)
@click.argument("domain")
@pairs_argument
@click.option("--limit", metavar="NAME", help="Only this limit. Needed for a rate, if several fit.")
@click.option("--rate", metavar="RATE", help="Such as 1000/m.")
@click.option("--burst", type=click.IntRange(0), help="With --rate, as in a rule file.")
@click.option("--concurrency", type=click.IntRange(0), help="For a concurrency limit.")
@click.option("--exempt", is_flag=True, help="Never count or refuse this caller.")
@click.option("--block", is_flag=True, help="Refuse all its requests that meet the limits.")
@click.option("--for", "duration", metavar="DURATION", help="End after this long, such as 2h.")
@click.option(
    "--until", type=parse_time, metavar="TIME", help="End then: ISO 8601, by default UTC."
)
@click.option(
    "--note", help="Who it is and why. It is shown as typed; the caller's values are not."
)
@asks_server
def set_override(remote: Remote, as_json: bool, pairs: tuple[str, ...], **fields: Any) -> None:
    """Set an override for the caller with these attributes.

    \b
      ratekeeper override set shop header:x-api-key=k1 --rate 1000/m --note "Acme, for launch"
      ratekeeper override set shop client_ip=192.0.2.1 --block --for 2h
    """
    answer = remote.call("override_set", attributes=attributes_of(pairs), **fields)
    if as_json:
        print_json(answer)
    else:
        _print(answer["overrides"])
    print_warnings(answer)


@override.command("list", epilog=USUAL_EXITS)
@click.argument("domain", required=False)
@click.option("--search", metavar="WORDS", help="Only those with each word, or with its mask.")
@asks_server
def list_overrides(remote: Remote, as_json: bool, domain: str | None, search: str | None) -> None:
    """List the overrides, with any reason why one has no effect."""
    listed = _found(remote, search) if search else _all(remote)
    found = [each for each in listed if domain in (None, each["domain"])]
    print_records(
        "overrides", found, as_json, _print, lambda: remote.call("override_list")["total"]
    )


@override.command(epilog=f"Exits with 0, 1 if there was none, {EXIT_CODES}.")
@click.argument("domain", required=False)
@pairs_argument
@click.option("--limit", metavar="NAME", help="Only in this limit.")
@click.option("--id", "ids", multiple=True, metavar="ID", help="As `list` shows it.")
@click.option("--only", type=click.Choice(_KINDS), help="Only an override of this kind.")
@click.option("--until", metavar="TIME", help="Only the one that ends then, or `never`.")
@click.option("--all", is_flag=True, help="All of them, even where one lies over another.")
@asks_server
def remove(
    remote: Remote,
    as_json: bool,
    domain: str | None,
    pairs: tuple[str, ...],
    limit: str | None,
    ids: tuple[str, ...],
    **which: Any,
) -> None:
    """Remove a caller's overrides, or those with these ids.

    Where one lies over another, such as a block over a standing rate, say which.

    \b
      ratekeeper override remove shop client_ip=192.0.2.1 --only block
    """
    if not domain and not ids:
        raise click.UsageError("give DOMAIN and the caller's attributes, or --id")
    caller = (
        {"domain": domain, "attributes": attributes_of(pairs), "limit": limit} if domain else None
    )
    given = {name: value for name, value in which.items() if value}
    answer = remote.call("override_remove", ids=ids, caller=caller, **given)
    end_removal(answer, as_json)


@override.command(epilog=USUAL_EXITS)
@asks_server
def export(remote: Remote, as_json: bool) -> None:
    """Print every override as a line of JSON, for `import`."""
    for each in _all(remote):
        if not each["terms"]:
            print_warning(f"left out {each['id']}: {each['state']}")
            continue
        del each["terms"], each["state"]
        given = {
            key: value for key, value in each.items() if value is not None and value is not False
        }
        click.echo(json.dumps(given))


@override.command("import", epilog=USUAL_EXITS)
@click.argument("file", type=click.File("rb"))
@asks_server
def import_overrides(remote: Remote, as_json: bool, file: BinaryIO) -> None:
    """Add the overrides in FILE, or in standard input for -. If a line is bad, none is added.

    Those that have ended are passed over.

    Each line is JSON: from `export`, or with the attributes and options of `set`.

    \b
      {"domain": "shop", "attributes": {"user": "42"}, "limit": "api", "rate": "1000/m"}
    """
    lines = list(json_lines(read_text(file)))
    if not lines:
        print_warning("the file has no overrides")
    for dry_run in True, False:
        answers = send(remote, "override_import", lines, dry_run)
    counts = "imported", "without_effect", "ended"
    totals = {key: sum(answer[key] for answer in answers) for key in counts}
    if as_json:
        print_json(totals)
    else:
        print_line(f"Imported {totals['imported']:,}.")
    if totals["ended"]:
        print_warning(f"{totals['ended']:,} have ended, and were passed over")
    if totals["without_effect"]:
        print_warning(f"{totals['without_effect']:,} have no effect here; `override list` says why")


def _all(remote: Remote) -> list[dict[str, Any]]:
    found = remote.listed("override_list", "overrides")
    return sorted(found, key=lambda o: (o["domain"], o["limit"], o["caller"], o["id"]))


def _found(remote: Remote, search: str) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    while True:
        page = remote.call("override_search", search=search, offset=len(found), count=500)
        found += page["overrides"]
        if len(found) >= page["found"] or not page["overrides"]:
            return found


def _print(overrides: list[dict[str, Any]]) -> None:
    columns = ["domain", "limit", "caller", "terms", "until", "state", "note", "id"]
    rows = []
    for each in overrides:
        # An override that lies beneath another has a row of its own, with its own end and note.
        terms = each["terms"].split("; then ")
        for height, ruling in enumerate([each, *(each["then"] or ())]):
            row = each | ruling | {"terms": terms[height], "until": time_text(ruling["until"])}
            if height:
                row["terms"] = f"then {terms[height]}"
                row["state"] = f"waits for the {terms[height - 1]} to end"
            rows.append([row[column] for column in columns])
    print_table(columns, rows)
