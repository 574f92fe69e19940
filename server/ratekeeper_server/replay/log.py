"""Reads log files into entries, and counts the lines that it cannot read."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Final

from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.entry import Entry
from ratekeeper_server.replay.formats.alb import read_alb
from ratekeeper_server.replay.formats.cloudfront import CloudFront
from ratekeeper_server.replay.formats.combined import read_combined
from ratekeeper_server.replay.formats.envoy import read_envoy
from ratekeeper_server.replay.formats.haproxy import read_haproxy
from ratekeeper_server.replay.formats.json_lines import JsonLines
from ratekeeper_server.replay.times import Unreadable
from ratekeeper_server.replay.wrappers import PREFIX, Piece

_MAX_LINE: Final = 128 << 10
_MOST_WRAPPERS: Final = 8
_MOST_UNFINISHED: Final = 64
_GZIP: Final = b"\x1f"
_TOO_LONG: Final = f"longer than {_MAX_LINE >> 10} KiB"
_UNFINISHED: Final = "it is the start of a line whose end is missing"
_UNKNOWN: Final = (
    "not in the format of nginx, Apache, Envoy, Istio, HAProxy, ALB or CloudFront,"
    " nor one JSON object a line"
)


@dataclass
class Skipped:
    """The lines that could not be read for one reason."""

    reason: str
    lines: int
    first: str  # This is the first such line, as FILE:LINE.


class LogReader:
    """Reads each line by its own shape, so one run may mix formats and wrappers."""

    def __init__(self, wanted: Collection[bytes], time_field: str | None) -> None:
        self.skipped: dict[str, Skipped] = {}
        self._read_json = JsonLines(wanted, time_field).read
        self._cloudfront = CloudFront()
        self._readers: list[Callable[[bytes], Entry | None]] = [
            read_combined,
            read_envoy,
            read_haproxy,
            read_alb,
            self._cloudfront.read,
        ]
        self._unfinished: dict[str, tuple[int, bytes]] = {}  # A stream has a line number and text.

    def entries(self, path: str) -> Iterator[Entry]:
        """Yield the readable entries of a log file, or of standard input for `-`."""
        name = "standard input" if path == "-" else path
        try:
            for number, line in enumerate(_lines(path), 1):
                try:
                    if line is None:
                        raise Unreadable(_TOO_LONG)
                    if entry := self._read(line, number):
                        yield entry
                except Unreadable as error:
                    self._skip(str(error), f"{name}:{number}")
        except (OSError, EOFError, zlib.error) as error:
            raise ReplayError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
        for number, _ in self._unfinished.values():
            self._skip(_UNFINISHED, f"{name}:{number}")
        self._unfinished.clear()

    def _skip(self, reason: str, place: str) -> None:
        self.skipped.setdefault(reason, Skipped(reason, 0, place)).lines += 1

    def _read(self, line: bytes, number: int) -> Entry | None:
        """Unwrap a line and read it. A blank, a header and an early piece give None."""
        for _ in range(_MOST_WRAPPERS):
            line = line.lstrip()
            if line[:1] == b"{":
                found = self._read_json(line)
                if not isinstance(found, Piece):
                    return found
                line = self._join(found, number)
            elif prefix := PREFIX.match(line):
                line = line[prefix.end() :]
                if stream := prefix["stream"]:
                    line = self._join(Piece(stream.decode(), line, prefix["tag"] == b"F"), number)
            else:
                return self._read_text(line.rstrip()) if line else None
        raise Unreadable(_UNKNOWN)

    def _join(self, piece: Piece, number: int) -> bytes:
        """Return the whole line if this is its last piece, and until then nothing."""
        first, text = self._unfinished.pop(piece.stream, (number, b""))
        text = (text + piece.text)[:_MAX_LINE]
        if not piece.is_last:
            if len(self._unfinished) == _MOST_UNFINISHED:
                raise Unreadable(_UNFINISHED)
            self._unfinished[piece.stream] = first, text
            return b""
        if len(text) == _MAX_LINE:
            raise Unreadable(_TOO_LONG)
        return text

    def _read_text(self, line: bytes) -> Entry | None:
        if line[:1] == b"#" and self._cloudfront.takes_header(line):
            return None
        readers = self._readers
        for read in readers:
            if entry := read(line):
                if read is not readers[0]:  # The next line is likely to have the same format.
                    readers.remove(read)
                    readers.insert(0, read)
                return entry
        raise Unreadable(_UNKNOWN)


def _lines(path: str) -> Iterator[bytes | None]:
    """Yield the lines of a file, which may be gzipped. None stands for one that is too long."""
    is_input = path == "-"
    with open(sys.stdin.fileno() if is_input else path, "rb", closefd=not is_input) as file:
        unzipped = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(_GZIP) else file
        # Latin-1 keeps every byte as it is. Text mode is only for its line ends.
        read = partial(io.TextIOWrapper(unzipped, "latin-1").readline, _MAX_LINE)
        for line in iter(read, ""):
            if len(line) < _MAX_LINE:
                # Spaces stay, since a piece of a line may end in one.
                yield line.encode("latin-1").removeprefix(codecs.BOM_UTF8).removesuffix(b"\n")
                continue
            while line and not line.endswith("\n"):
                line = read()
            yield None
