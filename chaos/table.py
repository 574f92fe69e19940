"""Prints results as a Markdown table."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass
class Row:
    """One fault's outcome. Its result is shown between its names and its figures."""

    names: list[str]
    figures: list[str]
    violations: list[str]


def print_table(headings: Sequence[str], rows: Iterable[Row]) -> list[str]:
    """Print each row as it comes, and return the first few violations of each."""
    violations = []
    _print_cells(headings)
    print("|---" * len(headings) + "|")
    for row in rows:
        _print_cells([*row.names, "**VIOLATED**" if row.violations else "ok", *row.figures])
        violations += [f"{', '.join(row.names)}: {each}" for each in row.violations[:5]]
    print()
    return violations


def _print_cells(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
