"""Names a caller for logs, pages and reports. Values are secrets unless they are addresses."""

from hashlib import blake2b
from typing import Final

from ratekeeper_server.model import Limit, split
from ratekeeper_server.rules.values.addresses import UNKNOWN, address, address_text
from ratekeeper_server.text import printable, text_of

_ADDRESSES: Final = b"client_ip", b"remote_address"
_LONGEST: Final = 200


def caller_label(limit: Limit, subject: bytes, secret: bytes = b"") -> str:
    """Such as `client_ip=192.0.2.1 user=#9f2c41d0`."""
    parts = split(subject)
    if limit.per is None:
        pairs = zip(parts[::2], parts[1::2], strict=True)
    else:
        pairs = zip(limit.per, parts, strict=True)
    shown = [f"{_text(name)}={_value(limit, name, value, secret)}" for name, value in pairs]
    return " ".join(shown) or "everyone"


def _value(limit: Limit, name: bytes, value: bytes, secret: bytes) -> str:
    if name == b"client_ip" and limit.per is not None and value[:1] in (b"\0", b"\1"):
        return address_text(int.from_bytes(value))
    if limit.show_values or not value or (name in _ADDRESSES and address(value) != UNKNOWN):
        return _text(value)
    return "#" + blake2b(value, digest_size=4, key=secret).hexdigest()


def _text(value: bytes) -> str:
    text = printable(text_of(value[:_LONGEST]))
    return f"{text}..." if len(value) > _LONGEST else text
