"""One spelling for each path, host and credential, so that a rule cannot be dodged by another."""

import re
from typing import Final
from urllib.parse import unquote_to_bytes

# This matches a path that every server reads alike, up to its query.
_USUAL: Final = re.compile(rb"(?:/[^%\\;?#/.][^%\\;?#/]*+)*+(?:/|(?<=[^/]))(?=[?#]|\Z)")
_ORIGIN: Final = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://[^/?#]*")
_QUERY: Final = re.compile(rb"[?#]")

# A scheme that is not here is spelt with one capital.
_SCHEMES: Final = {
    scheme.lower(): scheme
    for scheme in b"ApiKey Api-Key AWS AWS4-HMAC-SHA256 DPoP HMAC JWT MAC NTLM OAuth SSWS".split()
}


def path_readings(target: bytes, by_segment: bool = False) -> list[bytes]:
    """Return what a server may take a request's target for, the most resolved first.

    Servers disagree on whether dots, an escaped slash, a backslash or a `;` are special, and a
    request must not slip between their views. If rules count segments, an escaped slash may also
    stay inside its own.
    """
    if usual := _USUAL.match(target):
        return [usual[0]]
    origin = _ORIGIN.match(target)
    raw = _QUERY.split(target[origin.end() if origin else 0 :], maxsplit=1)[0]
    if _USUAL.match(raw):
        return [raw]
    decoded = unquote_to_bytes(raw)
    segments = decoded.split(b"/")
    escaped = [unquote_to_bytes(each) for each in raw.split(b"/")]
    readings = [
        _resolved([each.partition(b";")[0] for each in decoded.replace(b"\\", b"/").split(b"/")]),
        _resolved(segments),
        _resolved(escaped),
    ]
    if by_segment:
        readings.append(_resolved([each.replace(b"/", b"%2F") for each in escaped]))
    if b".." in segments:
        readings.append(b"/" + b"/".join(filter(None, segments)))
    return list(dict.fromkeys(readings))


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
    """Return a host's name in lower case, without a port or a final dot."""
    text = text.strip().lower()
    name, bracket, _ = text.partition(b"]" if text.startswith(b"[") else b":")
    return name + bracket if bracket == b"]" else name.rstrip(b".")


def folded(text: bytes) -> bytes:
    """Return the same bytes for all texts that differ only in case."""
    if text.isascii():
        return text.lower()
    # Some servers compare in upper case, where a dotless i is an I.
    return text.decode(errors="surrogateescape").upper().casefold().encode(errors="surrogateescape")


def trimmed_and_folded(text: bytes) -> bytes:
    return folded(text.decode(errors="surrogateescape").strip().encode(errors="surrogateescape"))


def credentials(header: bytes) -> bytes:
    """Spell an Authorization header's scheme as is usual, since HTTP ignores its case."""
    words = header.split(None, 1)
    if len(words) < 2:
        return header
    scheme, rest = words
    return b"%b %b" % (_SCHEMES.get(scheme.lower()) or scheme.capitalize(), rest)


def loose_credentials(header: bytes) -> bytes:
    return b" ".join(folded(header).split(None, 1))
