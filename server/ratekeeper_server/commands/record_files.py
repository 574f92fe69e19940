"""Reads files of overrides or accounts, and sends them to a server."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Final, TypeAlias

from ratekeeper_server.commands.remote import Mistake, NoAnswer, Remote, TooMuch

_CHUNK: Final = 500

Line: TypeAlias = tuple[int, dict[str, Any]]
"""A line is its number in the file, and the record that it has."""

# Numbers stay as they are written, since a caller's value may be a bare one.
_decode: Final = json.JSONDecoder(parse_int=str, parse_float=str).decode


def read_text(file: BinaryIO) -> str:
    """Read UTF-8, or the UTF-16 that PowerShell and Excel's "Unicode text" write."""
    data = file.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(data[: error.start + 1].splitlines())
        raise Mistake(f"line {line}: the file is not UTF-8; save it as that") from None


def json_lines(text: str) -> Iterator[Line]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if not line.strip():
            continue
        try:
            record = _decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep")
            raise Mistake(
                f"line {number} is not JSON ({cause}); write one object on each line"
            ) from None
        if not isinstance(record, dict):
            raise Mistake(f"line {number} must be one JSON object")
        yield number, {key: value for key, value in record.items() if value is not None}


def send(remote: Remote, operation: str, lines: Sequence[Line], dry_run: bool) -> Iterator[Any]:
    """Import the lines, or only have them checked. This gives the answer to each call."""
    at, size = 0, _CHUNK
    while chunk := lines[at : at + size]:
        try:
            answer = remote.call(operation, records=[each for _, each in chunk], dry_run=dry_run)
        except Mistake as error:
            if isinstance(error, TooMuch) and len(chunk) > 1:
                size = len(chunk) // 4 or 1
                continue
            where = "" if error.position is None else f"line {chunk[error.position][0]}: "
            raise Mistake(where + error.message + _so_far(at, dry_run)) from None
        except NoAnswer as error:
            raise NoAnswer(error.message + _so_far(at, dry_run)) from None
        at += len(chunk)
        yield answer


def _so_far(count: int, dry_run: bool) -> str:
    return f" (the first {count:,} are imported; run it again)" if count and not dry_run else ""
