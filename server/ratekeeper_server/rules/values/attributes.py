"""Reads a request's (name, value) pairs into the attributes that a domain's rules look at."""

import re
from collections.abc import Callable, Iterable
from typing import Final, TypeAlias
from urllib.parse import unquote_to_bytes

from ratekeeper_server.rules.values import spelling
from ratekeeper_server.rules.values.addresses import IPV4, UNKNOWN, Network, Networks, address
from ratekeeper_server.text import quoted

Pairs: TypeAlias = Iterable[tuple[bytes, bytes]]
Value: TypeAlias = tuple[bytes | int, bytes]
"""What conditions see (for client_ip, a number), and what names its bucket."""
Attributes: TypeAlias = dict[bytes, list[Value]]

CLIENT_IP: Final = b"client_ip"
_BUILT_IN: Final = {
    **{name: name for name in ("method", "host", "path", "client_ip")},
    "remote_address": "client_ip",
}
_COOKIE_ESCAPE: Final = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_JOIN: Final = re.compile(rb",(?! )")  # with a space, it is the client's own punctuation
_KINDS: Final = ("header", "query", "cookie")


def attribute_name(text: str) -> bytes:
    """A name in a rule file. Raises ValueError."""
    kind, colon, rest = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if colon and kind.removesuffix("s") in _KINDS and rest:
        kind = kind.removesuffix("s")
        return f"{kind}:{rest.lower() if kind == 'header' else rest}".encode()
    if kind.removesuffix("s") in _KINDS:
        raise ValueError(f"write {kind.removesuffix('s')}:NAME, with no space after the colon")
    if not text or re.search(r"[\s,]", text):
        raise ValueError(f"{quoted(text)} is not an attribute's name; write several as [a, b]")
    if text.startswith("$") or re.match(r"(header|query|cookie)s?\.", kind):
        raise ValueError(
            f"for {quoted(text)}, write client_ip, header:NAME, query:NAME or the like"
        )
    if text.lower() in ("client-ip", "clientip"):
        raise ValueError(f"for {quoted(text)}, write client_ip")
    return _BUILT_IN.get(text.lower(), text).encode()


def _cookie_value(text: bytes) -> bytes:
    """Undo quotes and escapes, as servers do. Some versions of `http.cookies` take seconds."""
    if len(text) > 1 and text[0] == text[-1] == ord('"'):
        text = _COOKIE_ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 8)]), text[1:-1])
    return unquote_to_bytes(text)


class AttributeReader:
    def __init__(
        self,
        names: Iterable[bytes],
        trusted_proxies: Iterable[Network] = (),
        ipv4_prefix: int = 32,
        ipv6_prefix: int = 64,
    ) -> None:
        self._names = frozenset(names)
        self._trusted = Networks((each, True) for each in trusted_proxies)
        self._ipv4_shift, self._ipv6_shift = 32 - ipv4_prefix, 128 - ipv6_prefix
        kinds = {name.partition(b":")[0] for name in self._names if b":" in name}
        self._wants_query, self._wants_headers = b"query" in kinds, bool(kinds - {b"query"})
        # Unbound, so that a reader is freed without the cycle collector.
        special: dict[bytes, Callable[[AttributeReader, Attributes, bytes], None]] = {}
        if CLIENT_IP in self._names:
            special[CLIENT_IP] = special[b"remote_address"] = AttributeReader._client_ip
        if b"method" in self._names:
            special[b"method"] = AttributeReader._method
        if b"host" in self._names:
            special[b"host"] = AttributeReader._host
        if b"path" in self._names or self._wants_query:
            special[b"path"] = AttributeReader._path
        if b"cookie" in kinds:
            special[b"header:cookie"] = AttributeReader._cookies
        self._special = special

    def read(self, pairs: Pairs) -> Attributes:
        found: Attributes = {}
        for name, value in pairs:
            if self._wants_headers and name[:7].lower() == b"header:":
                name, value = name.lower(), value.strip()
                if value.find(b",") >= 0:
                    self._joined(found, name, value)
            if name in self._special:
                self._special[name](self, found, value)
            elif name in found:
                found[name].append((value, value))
            elif name in self._names:
                found[name] = [(value, value)]
            elif name.lower() in self._special:
                self._special[name.lower()](self, found, value)
        return found

    def _add(self, found: Attributes, name: bytes, value: bytes) -> None:
        if name in self._names:
            found.setdefault(name, []).append((value, value))

    def _joined(self, found: Attributes, name: bytes, value: bytes) -> None:
        """Envoy and WSGI servers join a repeated header, and the backend may read either part."""
        if (name in self._names or name in self._special) and len(parts := _JOIN.split(value)) > 1:
            for part in dict.fromkeys(parts):
                if name in self._special:
                    self._special[name](self, found, part.strip())
                else:
                    self._add(found, name, part.strip())

    def _method(self, found: Attributes, value: bytes) -> None:
        self._add(found, b"method", value.upper())

    def _host(self, found: Attributes, value: bytes) -> None:
        self._add(found, b"host", spelling.host(value))

    def _path(self, found: Attributes, value: bytes) -> None:
        readings = [(each, each.rstrip(b"/")) for each in spelling.path_readings(value)]
        found.setdefault(b"path", []).extend(readings)
        if self._wants_query:
            query = value.partition(b"#")[0].partition(b"?")[2].replace(b"+", b" ")
            for field in filter(None, query.split(b"&")):
                name, _, text = field.partition(b"=")
                self._add(found, b"query:" + unquote_to_bytes(name), unquote_to_bytes(text))

    def _cookies(self, found: Attributes, value: bytes) -> None:
        self._add(found, b"header:cookie", value)
        for cookie in value.split(b";"):
            name, _, text = cookie.partition(b"=")
            if (name := b"cookie:" + name.strip()) in self._names:
                self._add(found, name, _cookie_value(text.strip()))

    def _client_ip(self, found: Attributes, value: bytes) -> None:
        found.setdefault(CLIENT_IP, []).append(self.client(value))

    def client(self, value: bytes) -> Value:
        """From an address, or a list like X-Forwarded-For: the rightmost that is not trusted."""
        hops = value.split(b",")
        number = address(hops.pop())
        while hops and self._trusted.covering(number):
            number = address(hops.pop())
        if number == UNKNOWN:
            # Whatever stands further left in a list is the client's own invention.
            return UNKNOWN, b"" if value.count(b",") or not value else b"?" + value
        shift = self._ipv4_shift if number >= IPV4 else self._ipv6_shift
        return number, (number >> shift << shift).to_bytes(17)
