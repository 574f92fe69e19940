"""Names a caller for logs, pages and reports. Values are secrets unless they are addresses."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import Final, TypeAlias

from ratekeeper_server.model import Limit, split
from ratekeeper_server.rules.values.addresses import UNKNOWN, address, address_text
from ratekeeper_server.rules.values.django_keys import KEY, TEXT, form_of
from ratekeeper_server.text import printable, text_of

_ADDRESSES: Final = b"client_ip", b"remote_address"
_LONGEST: Final = 200

Shown: TypeAlias = tuple[tuple[str, str], ...]
"""A caller is shown as its attributes' names, each with its value or that value's mask."""


def shown_caller(limit: Limit, subject: bytes, key: bytes = b"") -> Shown:
    return tuple(
        (_text(name), _value(limit, name, value, key)) for name, value in _pairs(limit, subject)
    )


def label_of(caller: Shown) -> str:
    """Return a caller in words, such as `client_ip=192.0.2.1 user=#9f2c41d0`."""
    return " ".join(f"{name}={value}" for name, value in caller) or "everyone"


def caller_label(limit: Limit, subject: bytes, key: bytes = b"") -> str:
    return label_of(shown_caller(limit, subject, key))


def lacking(limit: Limit, subject: bytes) -> list[str]:
    """The attributes of its `per` that the caller did not send."""
    return (
        [_text(name) for name, value in _pairs(limit, subject) if not value and name != b"path"]
        if limit.per and len(split(subject)) == len(limit.per)
        else []
    )


def _pairs(limit: Limit, subject: bytes) -> Iterable[tuple[bytes, bytes]]:
    parts = split(subject)
    if limit.per is None:
        # The limit's label already has its site.
        return (
            pair for pair in zip(parts[::2], parts[1::2], strict=True) if pair not in limit.site
        )
    if len(parts) > len(limit.per):  # An OPTIONS request is counted by its address.
        return zip((*limit.per, b"client_ip"), parts, strict=True)
    return zip(limit.per, parts, strict=True)


def _value(limit: Limit, name: bytes, value: bytes, secret: bytes) -> str:
    # This is how `AttributeReader` names an address's bucket.
    if name == b"client_ip" and len(value) == 17 and (number := int.from_bytes(value)) < UNKNOWN:
        return address_text(number)
    if limit.show_values or not value or (name in _ADDRESSES and address(value) != UNKNOWN):
        return _text(value)
    if limit.site and name == KEY and form_of(value) != TEXT:
        return _text(value)
    return "#" + blake2b(value, digest_size=4, key=secret).hexdigest()


def _text(value: bytes) -> str:
    text = printable(text_of(value[:_LONGEST]))
    return f"{text}..." if len(value) > _LONGEST else text
