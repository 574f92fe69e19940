"""Reads log files into entries, and counts the lines that it cannot read."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Final, cast

from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.json_lines import JsonLines
from ratekeeper_server.replay.text_lines import Entry, read_combined, read_envoy
from ratekeeper_server.replay.times import Unreadable

_MAX_LINE: Final = 128 << 10
_GZIP: Final = b"\x1f"


@dataclass
class Skipped:
    reason: str
    lines: int
    first: str  # file:line


class LogReader:
    """Each line's start tells its format, so one run may mix them."""

    def __init__(self, wanted: Collection[bytes], time_field: str | None) -> None:
        self.skipped: dict[str, Skipped] = {}
        self._readers = {b"{": JsonLines(wanted, time_field).read, b"[": read_envoy}

    def entries(self, path: str) -> Iterator[Entry]:
        """`-` is standard input."""
        name = "standard input" if path == "-" else path
        try:
            for number, line in enumerate(_lines(path), 1):
                try:
                    if line is None:
                        raise Unreadable(f"longer than {_MAX_LINE >> 10} KiB")
                    if line:
                        yield self._readers.get(line[:1], read_combined)(line)
                except Unreadable as error:
                    first = Skipped(str(error), 0, f"{name}:{number}")
                    self.skipped.setdefault(first.reason, first).lines += 1
        except (OSError, EOFError, zlib.error) as error:
            raise ReplayError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _lines(path: str) -> Iterator[bytes | None]:
    """None stands for a line that is too long."""
    with ExitStack() as stack:
        stdin = cast(io.BufferedReader, sys.stdin.buffer)
        file = stdin if path == "-" else stack.enter_context(open(path, "rb"))
        is_zipped = file.peek(1).startswith(_GZIP)
        read = partial((gzip.GzipFile(fileobj=file) if is_zipped else file).readline, _MAX_LINE)
        for line in iter(read, b""):
            if len(line) < _MAX_LINE:
                yield line.removeprefix(codecs.BOM_UTF8).strip()
                continue
            while line and not line.endswith(b"\n"):
                line = read()
            yield None
