"""Names a caller for logs, pages and reports. Values are secrets unless they are addresses."""

import re
from collections.abc import Iterable
from hashlib import blake2b
from typing import Final

from ratekeeper_server.model import Limit, split
from ratekeeper_server.rules.values.addresses import UNKNOWN, address, address_text
from ratekeeper_server.rules.values.attributes import CLIENT_IP, Pair
from ratekeeper_server.rules.values.django_keys import KEY, TEXT, form_of
from ratekeeper_server.text import printable, text_of

ADDRESSES: Final = CLIENT_IP, b"remote_address"
_LONGEST: Final = 200
_LONGEST_START: Final = 100  # This much is shown of a value that cannot be shown whole.
_MASKED: Final = re.compile(r"(?s)(?:.*\.\.\.)?(#[0-9a-f]{8})")
_MISCOPIED: Final = re.compile(r"#[0-9a-fA-F]{3,10}\W?|\s*#[0-9a-f]{8}\s*")
_NEEDS_NO_QUOTES: Final = re.compile(r"[\w#@%+=:,./-]+")

type Shown = tuple[tuple[str, str], ...]
"""A caller is shown as its attributes' names, each with its value or that value's mask."""


def shown_caller(limit: Limit, subject: bytes, key: bytes = b"") -> Shown:
    pairs = caller_pairs(limit, subject)
    shown = [(_text(name), _value(limit, name, value, key)) for name, value in pairs]
    if is_preflight(limit, subject) and not mask_in(shown[-1][1]):
        # Typed in, these attributes would mean the bucket of all other requests that lack them.
        shown[-1] = shown[-1][0], _with_mask(pairs[-1][1], key)
    return tuple(shown)


def label_of(caller: Shown) -> str:
    """Return a caller as it would be typed, such as `client_ip=192.0.2.1 user=#9f2c41d0`."""
    words = [f"{name}={_in_quotes(value)}" for name, value in caller]
    if empty := [name for name, value in caller if not value]:
        words.append(f"(requests with no {' or '.join(empty)})")
    return " ".join(words) or "everyone"


def caller_label(limit: Limit, subject: bytes, key: bytes = b"") -> str:
    return label_of(shown_caller(limit, subject, key))


def value_label(limit: Limit, name: bytes, value: bytes, key: bytes) -> str:
    """Return the `caller_label` in a limit that is `per` one attribute, from its value."""
    return f"{_text(name)}={_in_quotes(_value(limit, name, _as_sent(limit, name, value), key))}"


def mask_of(value: bytes, key: bytes) -> str:
    return "#" + blake2b(value, digest_size=4, key=key).hexdigest()


def mask_in(text: str) -> str | None:
    """Return the mask that a text is, or that follows the start of a value in it."""
    found = _MASKED.fullmatch(text) if text[-9:-8] == "#" else None
    return found[1] if found else None


def resembles_mask(text: str) -> bool:
    """Return whether a text is no mask, but may be one that was copied badly."""
    return not mask_in(text) and bool(_MISCOPIED.fullmatch(text))


def has_masks(caller: Iterable[tuple[str, str]]) -> bool:
    return any(mask_in(value) for _, value in caller)


def lacking(limit: Limit, subject: bytes) -> list[str]:
    """Return the attributes of a limit's `per` that the caller did not send."""
    return (
        [_text(name) for name, value in _pairs(limit, subject) if not value and name != b"path"]
        if limit.per and not is_preflight(limit, subject)
        else []
    )


def is_preflight(limit: Limit, subject: bytes) -> bool:
    """Return whether this is the bucket of an OPTIONS request, which is counted by its address."""
    return limit.per is not None and len(split(subject)) > len(limit.per)


def caller_pairs(limit: Limit, subject: bytes) -> list[Pair]:
    """Return a bucket's attributes as a request would carry them."""
    return [(name, _as_sent(limit, name, value)) for name, value in _pairs(limit, subject)]


def _pairs(limit: Limit, subject: bytes) -> Iterable[Pair]:
    parts = split(subject)
    if limit.per is None:
        # The limit's label already has its site.
        return (
            pair for pair in zip(parts[::2], parts[1::2], strict=True) if pair not in limit.site
        )
    names = (*limit.per, CLIENT_IP) if is_preflight(limit, subject) else limit.per
    return zip(names, parts, strict=True)


def _as_sent(limit: Limit, name: bytes, value: bytes) -> bytes:
    """Undo the way in which `AttributeReader` names the buckets of an address and of `/`."""
    if name == CLIENT_IP and len(value) == 17 and (number := int.from_bytes(value)) < UNKNOWN:
        return address_text(number).encode()
    return b"/" if limit.per and name == b"path" and not value else value


def _value(limit: Limit, name: bytes, value: bytes, key: bytes) -> str:
    is_address = name in ADDRESSES and address(value) != UNKNOWN
    is_view_address = limit.site and name == KEY and form_of(value) != TEXT
    if not value or is_address or is_view_address or (name, value) == (b"path", b"/"):
        return _text(value)
    if not limit.show_values:
        return mask_of(value, key)
    return _text(value) if _can_be_typed(name, value) else _with_mask(value, key)


def _can_be_typed(name: bytes, value: bytes) -> bool:
    """Return whether the value as it is shown, when an operator gives it back, means itself."""
    text = _text(value)
    # A header would be split at its commas, and a path would be decoded for a second time.
    signs = "," if name.startswith(b"header:") else "%?#;" if name == b"path" else ""
    is_misread = name in ADDRESSES or mask_in(text) or any(sign in text for sign in signs)
    return text.encode() == value and not is_misread and not ("'" in text and '"' in text)


def _with_mask(value: bytes, key: bytes) -> str:
    # The start has no double quotes, so that there is always a kind of quotes to put it in.
    start = _text(value[:_LONGEST_START]).replace('"', "'")
    return f"{start}...{mask_of(value, key)}"


def _in_quotes(text: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return f'"{text}"' if "'" in text else f"'{text}'"


def _text(value: bytes) -> str:
    text = printable(text_of(value[:_LONGEST]))
    return f"{text}..." if len(value) > _LONGEST else text
