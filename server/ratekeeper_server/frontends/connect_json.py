"""Converts between the JSON of Connect and the messages that gRPC would carry."""

import json
import re
from base64 import b64encode
from typing import Any, Final

from google.protobuf import json_format
from google.protobuf.message import Message

from ratekeeper_server.frontends.connect_error import ConnectError, dump
from ratekeeper_server.model import MAX_ENTRIES
from ratekeeper_server.rpc.grpc_method import Status
from ratekeeper_server.text import quoted

MAX_ITEMS: Final = 50_000  # A body within MAX_REQUEST has more only if its items are nearly empty.
_SURROGATE: Final = re.compile("[\ud800-\udfff]")


def to_json(kind: type[Message], message: bytes) -> bytes:
    """Encode a reply with its defaults, since a refusal would otherwise have no `allowed`."""
    reply = kind.FromString(message)
    return dump(json_format.MessageToDict(reply, always_print_fields_with_no_presence=True))


def from_json(kind: type[Message], body: bytes) -> bytes:
    """Return the message that gRPC would have brought. Raises ConnectError."""
    items = 0

    def read_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal items
        fields = _encodable(pairs)
        for name, value in fields.items():
            if name == "attributes" and isinstance(value, dict):
                raise ValueError('write attributes as a list, [{"name": "user", "value": "kim"}]')
            _check_types(name, value)
            if isinstance(value, list):
                del value[MAX_ENTRIES + 1 :]  # The handlers need no more to refuse the list.
                items += len(value)
        if items > MAX_ITEMS:
            reason = f"the call has more than {MAX_ITEMS} checks and attributes"
            raise ConnectError(Status.RESOURCE_EXHAUSTED, reason)
        return fields

    try:
        text = body.decode(errors="surrogateescape").removeprefix("\ufeff")
        fields = json.loads(text, object_pairs_hook=read_object, strict=False)
        if not isinstance(fields, dict):
            raise ValueError("expected an object")
        return json_format.ParseDict(fields, kind()).SerializeToString()
    except ConnectError:
        raise
    except Exception as error:  # For odd values, protobuf raises more kinds than ParseError.
        reason = f"not a {kind.__name__} in JSON: {error!s:.500}".replace("\n", "")
        raise ConnectError(Status.INVALID_ARGUMENT, reason) from None


def _check_types(name: str, value: object) -> None:
    """Refuse what protobuf would misread, or would blame on nothing. Raises ValueError."""
    if name == "costs" and isinstance(value, dict):
        for cost, amount in value.items():
            if amount is None or isinstance(amount, bool):
                raise ValueError(
                    f"the cost {quoted(cost)} must be a number, not {json.dumps(amount)}"
                )
    elif name == "cost" and value is None:  # JavaScript writes NaN so, and a settlement reads 0.
        raise ValueError("`cost` must be a number, not null")
    elif name == "attributes" and isinstance(value, list):
        for each in value[:MAX_ENTRIES]:
            if isinstance(each, dict) and not isinstance(each.get("value"), str | None):
                raise ValueError(f"the value of {quoted(str(each.get('name')))} must be a string")


def _encodable(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's fields without lone surrogates, which a protobuf string cannot hold.

    An end user can write them, so they must not cause an error. An attribute's value gets the bytes
    that the Python client sends for it, and thus the same count. Raises ValueError.
    """
    fields: dict[str, Any] = {}
    raw = {}
    for name, value in pairs:
        if isinstance(value, str) and _SURROGATE.search(value):
            if name == "value":
                raw["rawValue"], value = b64encode(value.encode(errors="surrogatepass")), ""
            else:
                value = _escaped(value)
        name = _escaped(name)
        if name in fields:
            raise ValueError(f"the field {quoted(name)} is there twice")
        fields[name] = value
    return fields | raw


def _escaped(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
