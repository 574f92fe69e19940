"""Reads files of overrides or accounts, and sends them to a server."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Final
lazy from concurrent.futures import ThreadPoolExecutor

from ratekeeper_server.commands.remote import Mistake, NoAnswer, Remote, TooMuch

_CHUNK: Final = 500

type Line = tuple[int, dict[str, Any]]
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


def send(
    remote: Remote,
    operation: str,
    lines: Sequence[Line],
    dry_run: bool,
    at_once: int = 1,
    **fields: Any,
) -> list[Any]:
    """Import the lines, or only have them checked, and return the answer to each call.

    If their order does not matter, several calls `at_once` keep both the server and Redis busy.
    """
    chunks = [lines[at : at + _CHUNK] for at in range(0, len(lines), _CHUNK)]
    call = partial(remote.call, operation, dry_run=dry_run, **fields)
    try:
        with ThreadPoolExecutor(at_once) as pool:
            answers = pool.map(partial(_send_chunk, call), chunks)
            return list(chain.from_iterable(answers))
    except (Mistake, NoAnswer) as error:
        if dry_run:
            raise
        advice = "some lines may have been imported, so run the command again"
        raise type(error)(f"{error.message} ({advice})") from None


def _send_chunk(call: Callable[..., Any], chunk: Sequence[Line]) -> list[Any]:
    try:
        return [call(records=[each for _, each in chunk])]
    except TooMuch as error:
        if not (half := len(chunk) // 2):
            raise Mistake(f"line {chunk[0][0]}: {error.message}") from None
    except Mistake as error:
        if error.position is None:
            raise
        raise Mistake(f"line {chunk[error.position][0]}: {error.message}") from None
    return _send_chunk(call, chunk[:half]) + _send_chunk(call, chunk[half:])
