"""`ratekeeper limits`."""

from typing import Any

import click

from ratekeeper_server.commands.output import print_records, print_table, print_warning, time_text
from ratekeeper_server.commands.remote import USUAL_EXITS, Remote, asks_server


@click.command(epilog=USUAL_EXITS)
@click.argument("domain", required=False)
@click.option("--search", metavar="TEXT", help="Only those whose DOMAIN/NAME contains this.")
@asks_server
def limits(remote: Remote, as_json: bool, domain: str | None, search: str | None) -> None:
    """List the rules' limits, and the inline ones that applications have brought.

    \b
      ratekeeper limits django --search login
    """
    answer = remote.call("rules", domain=domain, search=search)
    print_records(
        "limits", answer["limits"], as_json, _print, lambda: remote.call("rules")["total"]
    )
    if more := answer["total"] - len(answer["limits"]):
        print_warning(f"{more:,} more are not shown; narrow the list with --search")
    for each in answer.get("warnings", []):
        print_warning(each)


def _print(found: list[dict[str, Any]]) -> None:
    rows = [
        (e["domain"], e["limit"], e["terms"], ", ".join(e["per"]), time_text(e.get("last_used")))
        for e in found
    ]
    header = ["domain", "limit", "terms", "per", "last used"]
    width = len(header) - (not any(row[-1] for row in rows))  # Only inline limits have a last use.
    print_table(header[:width], [row[:width] for row in rows])
