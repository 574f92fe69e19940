"""Reads a file of accounts: JSON lines, or CSV as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO, Final
lazy from _csv import Reader

from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.commands.record_files import Line, json_lines, read_text
from ratekeeper_server.commands.remote import Mistake
from ratekeeper_server.rules.values.loose_names import is_key_name
from ratekeeper_server.text import listing, printable, quoted

_DELIMITERS: Final = ",;\t|"
_MOST_TITLE_ROWS: Final = 20
_ROUNDED: Final = re.compile(r"\d([.,]\d+)?E\+\d\d")  # A spreadsheet does this to a long number.


def read_accounts(file: BinaryIO, keys: Mapping[str, str], domain: str | None) -> list[Line]:
    """Return the records that `account_import` takes. Raises Mistake.

    `keys` has the `by` of each domain with accounts. `domain` is for the lines that name none.
    """
    text = read_text(file)
    is_json = text.lstrip()[:1] in ("", "{", "[")
    lines = list(json_lines(text) if is_json else _csv_lines(text, set(keys.values())))
    if not lines:
        print_warning("the file has no accounts")
    usual = domain or (next(iter(keys)) if len(keys) == 1 else None)
    if usual is None and lines and not any(fields.get("domain") for _, fields in lines):
        choices = listing([quoted(each) for each in keys], " or ")
        message = f"several domains have accounts; give {choices} before the file's name"
        raise Mistake(printable(message))
    return [(number, _record(number, fields, usual)) for number, fields in lines]


def _record(number: int, fields: dict[str, Any], usual: str | None) -> dict[str, Any]:
    """Return a record from a line, which has the attributes either at its top or nested."""
    domain = fields.pop("domain", None) or usual
    if domain is None:
        raise Mistake(f"line {number} names no domain; give the DOMAIN before the file's name")
    if isinstance(fields.get("attributes"), dict | list):
        return fields | {"domain": domain}
    return {"domain": domain, "attributes": fields}


def refuse_repeats(lines: Sequence[Line], ids: Iterable[str]) -> None:
    """Raise Mistake if two lines differ on one caller, since either might be the one meant."""
    first: dict[str, Line] = {}
    for line, account_id in zip(lines, ids, strict=True):
        number, record = first.setdefault(account_id, line)
        if record != line[1]:
            raise Mistake(f"line {line[0]}: this caller is also on line {number}; keep one")


def _csv_lines(text: str, keys: set[str]) -> Iterator[Line]:
    rows, header = _table(text, keys)
    names = ["domain" if each.lower() == "domain" else each for each in header]
    if twice := [each for each in names if each and names.count(each) > 1]:
        raise Mistake(printable(f"line {rows.line_num}: two columns are {quoted(twice[0])}"))
    width = max(position for position, each in enumerate(names, 1) if each)
    number = rows.line_num + 1
    try:
        for row in rows:
            cells = [each.strip() for each in row]
            if any(cells) and cells != header:
                yield number, _fields(number, names[:width], cells)
            number = rows.line_num + 1
    except csv.Error as error:
        raise Mistake(f"line {number} is not CSV ({error}); look at its quotes") from None


def _fields(number: int, names: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) < len(names) or any(cells[len(names) :]):
        raise Mistake(f"line {number} has {len(cells)} cells, but the header has {len(names)}")
    fields = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
    if "" in fields:
        raise Mistake(f"line {number} has a value in a column that has no name")
    for name, cell in fields.items():
        if "E+" in cell and _ROUNDED.fullmatch(cell):
            fix = "format that column as text, and enter it again"
            message = f"line {number}: a spreadsheet has rounded {quoted(name)} to {cell}; {fix}"
            raise Mistake(printable(message))
    return fields


def _table(text: str, keys: set[str]) -> tuple[Reader, list[str]]:
    """Return the rows below the header, and the header, which is the row that names the key.

    That row also shows the delimiter, so neither a title above it nor a locale needs a guess.
    """
    for delimiter in _DELIMITERS:
        source = io.StringIO(text, newline="")
        rows = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            for row in islice(rows, _MOST_TITLE_ROWS):
                header = [each.strip() for each in row]
                if any(is_key_name(each, by) for each in header for by in keys):
                    return rows, header
    wanted = listing([quoted(each) for each in sorted(keys)], " or ")
    raise Mistake(f"line 1: write JSON lines, or CSV whose header has a column {wanted}")
