"""One spelling for each path and host, so that a rule cannot be dodged by another."""

import re
from typing import Final
from urllib.parse import unquote_to_bytes

_UNUSUAL: Final = re.compile(rb"[%\\;?#]|/[/.]|^[^/]|^$")
_ORIGIN: Final = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://[^/?#]*")
_QUERY: Final = re.compile(rb"[?#]")


def path_readings(target: bytes) -> list[bytes]:
    """What a server may take a request's target for. The first reading names its bucket.

    Servers disagree on whether an escaped slash, a backslash or a `;` is special, and a request
    must not slip between the two views.
    """
    if not _UNUSUAL.search(target):
        return [target]
    origin = _ORIGIN.match(target)
    raw = _QUERY.split(target[origin.end() if origin else 0 :], maxsplit=1)[0]
    segments = unquote_to_bytes(raw).replace(b"\\", b"/").split(b"/")
    loose = _resolved([segment.partition(b";")[0] for segment in segments])
    strict = _resolved([unquote_to_bytes(segment) for segment in raw.split(b"/")])
    return [loose] if loose == strict else [loose, strict]


def _resolved(segments: list[bytes]) -> bytes:
    kept: list[bytes] = []
    for segment in segments:
        if segment == b"..":
            del kept[-1:]
        elif segment not in (b"", b"."):
            kept.append(segment)
    is_folder = kept and segments[-1] in (b"", b".", b"..")
    return b"/" + b"/".join(kept) + (b"/" if is_folder else b"")


def host(text: bytes) -> bytes:
    """In lower case, without a port or a final dot."""
    text = text.strip().lower()
    if text.count(b":") == 1 or b"]:" in text:
        text = text.rpartition(b":")[0]
    return text.removesuffix(b".")
