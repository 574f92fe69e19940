"""Reads log files into entries, and counts the lines that it cannot read."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Final

from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.json_lines import JsonLines
from ratekeeper_server.replay.text_lines import Entry, read_combined, read_envoy
from ratekeeper_server.replay.times import Unreadable

_MAX_LINE: Final = 128 << 10
_GZIP: Final = b"\x1f"


@dataclass
class Skipped:
    """The lines that could not be read for one reason."""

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
    is_input = path == "-"
    with open(sys.stdin.fileno() if is_input else path, "rb", closefd=not is_input) as file:
        unzipped = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(_GZIP) else file
        # Latin-1 keeps every byte as it is. Text mode is only for its line ends.
        read = partial(io.TextIOWrapper(unzipped, "latin-1").readline, _MAX_LINE)
        for line in iter(read, ""):
            if len(line) < _MAX_LINE:
                yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
                continue
            while line and not line.endswith("\n"):
                line = read()
            yield None
