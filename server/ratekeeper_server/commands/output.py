"""What commands print. Any text may come from a caller, so none may act on the terminal."""

import json
from collections.abc import Iterable, Sequence

import click

from ratekeeper_server.text import printable


def print_line(text: str = "") -> None:
    click.echo(printable(text))


def print_warning(text: object) -> None:
    click.echo(printable(f"warning: {text}"), err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are set to the right. None is an empty cell."""
    from tabulate import tabulate

    listed = list(rows)
    sides = [
        "right" if any(type(cell) in (int, float) for cell in column) else "left"
        for column in zip(*listed, strict=True)
    ]
    cells = [[_cell(each) for each in row] for row in listed]
    titles = [printable(title) for title in header]
    click.echo(tabulate(cells, titles, disable_numparse=True, colalign=sides))


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:,}" if type(value) is int else printable(str(value))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))  # all in ASCII, with control characters escaped
