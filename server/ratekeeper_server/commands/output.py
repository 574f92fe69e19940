"""What commands print. Any text may come from a caller, so none may act on the terminal."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import click
lazy from tabulate import tabulate

from ratekeeper_server.text import printable


def print_line(text: str = "") -> None:
    click.echo(printable(text))


def print_warning(text: object) -> None:
    click.echo(printable(f"warning: {text}"), err=True)


def time_text(unix_time: float | None) -> str | None:
    return f"{datetime.fromtimestamp(unix_time, UTC):%F %TZ}" if unix_time else None


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are set to the right. None is an empty cell."""
    listed = list(rows)
    sides = [
        "right" if any(type(cell) in (int, float, Decimal) for cell in column) else "left"
        for column in zip(*listed, strict=True)
    ]
    cells = [[_cell(each) for each in row] for row in listed]
    titles = [printable(title) for title in header]
    click.echo(tabulate(cells, titles, disable_numparse=True, colalign=sides))


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Decimal):
        return f"{value:,f}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print CSV in UTF-8, in which a spreadsheet takes no text for a formula."""
    with open(sys.stdout.fileno(), "w", encoding="utf-8", newline="", closefd=False) as stream:
        # Quotes keep a cell whole in the locales that split at semicolons.
        writer = csv.writer(stream, quoting=csv.QUOTE_ALL)
        writer.writerows([_csv_cell(each) for each in row] for row in (header, *rows))


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return f"{value:f}" if isinstance(value, Decimal) else value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))  # This escapes whatever could act on a terminal.


def end_removal(answer: dict[str, Any], as_json: bool) -> None:
    """Print how many records were removed, and exit with 1 if there were none."""
    if as_json:
        print_json(answer)
    else:
        print_line(f"Removed {answer['removed']}.")
    raise SystemExit(0 if answer["removed"] else 1)


def print_records(
    kind: str,
    records: list[dict[str, Any]],
    as_json: bool,
    print_as_table: Callable[[list[dict[str, Any]]], None],
    count_all: Callable[[], int],
) -> None:
    """Print a listing. An empty one gets a sentence, since a bare header looks like a fault.

    `count_all` counts the records without any search or domain that has narrowed the listing.
    """
    if as_json:
        print_json({kind: records})
    elif records:
        print_as_table(records)
    elif total := count_all():
        single = f"The only {kind[:-1]} does not match."
        print_line(single if total == 1 else f"None of the {total:,} {kind} matches.")
    else:
        print_line(f"There are no {kind}.")


def print_warnings(answer: dict[str, Any]) -> None:
    """Print those in an answer of the admin API. The previous release sends none."""
    for warning in answer.get("warnings", ()):
        print_warning(warning)
