"""Reads a request's (name, value) pairs into the attributes that a domain's rules look at."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Final
from urllib.parse import unquote_to_bytes

from ratekeeper_server.rules.values import spelling
from ratekeeper_server.rules.values.addresses import IPV4, UNKNOWN, Network, Networks, address
from ratekeeper_server.rules.values.templates import Template, Templates, shared_name
from ratekeeper_server.text import quoted

type Pair = tuple[bytes, bytes]
type Pairs = Iterable[Pair]
type Value = tuple[bytes, bytes | int, bytes]
"""A value is its attribute's name, what conditions see, and what names its bucket.

For client_ip, conditions see a number.
"""
type Attributes = dict[bytes, list[Value]]

CLIENT_IP: Final = b"client_ip"
# These two serve `client_ip_header`. No rule can name them, since they have a space.
STATED_CLIENT_IP: Final = b"stated client_ip"
_FROM_A_PROXY: Final = b"from a proxy"
# This is another name for `path`, such as the one that a mounted application knows it by.
INNER_PATH: Final = b"inner path"
_BUILT_IN: Final = {
    **{name: name for name in ("method", "host", "path", "client_ip")},
    "remote_address": "client_ip",
}
_COOKIE_ESCAPE: Final = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
_JOIN: Final = re.compile(rb",(?! )")  # A comma before a space is the client's own punctuation.
_CREDENTIALS: Final = b"header:authorization", b"header:proxy-authorization"
_COMMA: Final = ord(",")  # A number is found in bytes several times faster than bytes are.
_KINDS: Final = ("header", "query", "cookie", "param")


def attribute_name(text: str) -> bytes:
    """Read an attribute's name from a rule file, in its usual spelling. Raises ValueError."""
    kind, colon, rest = (part.strip() for part in text.partition(":"))
    kind = kind.lower()
    if colon and kind.removesuffix("s") in _KINDS and kind != "params" and rest:
        kind = kind.removesuffix("s")
        return f"{kind}:{rest.lower() if kind == 'header' else rest}".encode()
    if kind.removesuffix("s") in _KINDS and kind not in ("param", "params"):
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


def comes_from_end_user(name: bytes) -> bool:
    return name.decode() in _BUILT_IN or (b":" in name and not has_unknown_kind(name))


def has_unknown_kind(name: bytes) -> bool:
    kind, colon, _ = name.partition(b":")
    return bool(kind and colon) and kind.decode() not in _KINDS


def _cookie_value(text: bytes) -> bytes:
    """Undo quotes and escapes, as servers do. Some versions of `http.cookies` take seconds."""
    if len(text) > 1 and text[0] == text[-1] == ord('"'):
        text = _COOKIE_ESCAPE.sub(lambda found: found[2] or bytes([int(found[1], 8)]), text[1:-1])
    return unquote_to_bytes(text)


def believe_stated_client[T](found: dict[bytes, list[T]]) -> None:
    """Put the address in `client_ip_header` in the place of client_ip, if a proxy has sent it."""
    stated, from_proxies = found.pop(STATED_CLIENT_IP, []), found.pop(_FROM_A_PROXY, [])
    if stated and from_proxies and len(from_proxies) == len(found[CLIENT_IP]):
        found[CLIENT_IP] = stated[-1:]  # An end user's own would come before the proxy's.


# The methods are kept unbound, so that a reader is freed without the cycle collector.
type _Read = Callable[[AttributeReader, bytes, bytes], list[Value]]


class AttributeReader:
    """Reads the attributes that have some names, each in its one spelling."""

    def __init__(
        self,
        names: Iterable[bytes],
        trusted_proxies: Iterable[Network] = (),
        ipv4_prefix: int = 32,
        ipv6_prefix: int = 64,
        client_ip_header: bytes = b"",
        named_paths: Collection[bytes] = (),
        templates: Collection[Template] = (),
    ) -> None:
        """A path that is one of `named_paths` but for its case shares that one's bucket."""
        self._names = frozenset(names)
        self._trusted = Networks((each, True) for each in trusted_proxies)
        self._ipv4_shift, self._ipv6_shift = 32 - ipv4_prefix, 128 - ipv6_prefix
        self._client_ip_header = client_ip_header if CLIENT_IP in self._names else b""
        self._named_paths = {spelling.folded(each): each for each in sorted(named_paths)}
        self._templates: Templates[Template] | None = None
        for each in templates:
            if any(name in self._names for _, name in each.parameters):
                self._templates = self._templates or Templates()
                self._templates.add(each.respelt(spelling.folded), each)
        self._reads_segments = bool(templates)
        kinds = {name.partition(b":")[0] for name in self._names if b":" in name}
        self._wants_query = b"query" in kinds
        self._wants_cookies = b"cookie" in kinds
        # The name of each of these may come in any case.
        self._special: dict[bytes, _Read] = {}
        headers = {name for name in self._names if name.startswith(b"header:")}
        headers |= {b"header:cookie"} if self._wants_cookies else set()
        for name in filter(None, [*headers, self._client_ip_header]):
            has_meaning = name in (*_CREDENTIALS, b"header:cookie", self._client_ip_header)
            read = AttributeReader._header_with_meaning if has_meaning else AttributeReader._header
            self._special[name] = read
        if CLIENT_IP in self._names:
            self._special[CLIENT_IP] = self._special[b"remote_address"] = AttributeReader._client_ip
        if b"method" in self._names:
            self._special[b"method"] = AttributeReader._method
        if b"host" in self._names:
            self._special[b"host"] = AttributeReader._host
        if b"path" in self._names or self._wants_query:
            self._special[b"path"] = AttributeReader._path
        if b"path" in self._names:
            self._special[INNER_PATH] = AttributeReader._inner_path

    @property
    def needs(self) -> set[bytes]:
        """The attributes that a caller must send, with only the named query fields and cookies."""
        sent = {name for name in self._names if not name.startswith(b"param:")}
        sent |= {b"path"} if self._wants_query or self._templates else set()
        sent |= {INNER_PATH} if INNER_PATH in self._special else set()
        return sent | ({self._client_ip_header} if self._client_ip_header else set())

    def read(self, pairs: Pairs) -> Attributes:
        found: Attributes = {}
        for name, text in pairs:
            for value in self.values(name, text):
                found.setdefault(shared_name(value[0]), []).append(value)
        believe_stated_client(found)
        return found

    def reads(self, name: bytes) -> bool:
        return name in self._names or name.lower() in self._special

    def values(self, name: bytes, text: bytes) -> list[Value]:
        """Read one pair. It may hold several values, as a path with a query does, or none."""
        if read := self._special.get(name):
            return read(self, name, text)
        if name in self._names:
            return [(name, text, text)]
        name = name.lower()
        return self._special[name](self, name, text) if name in self._special else []

    def _header(self, name: bytes, text: bytes) -> list[Value]:
        text = text.strip()
        # Envoy and WSGI servers join a repeated header, and the backend may read either part.
        if _COMMA in text and len(parts := _JOIN.split(text)) > 1:
            texts = [*map(bytes.strip, dict.fromkeys(parts)), text]
            return [(name, each, each) for each in texts]
        return [(name, text, text)]

    def _header_with_meaning(self, name: bytes, text: bytes) -> list[Value]:
        """Read a header that has credentials, cookies or the client's address."""
        values = self._header(name, text)
        found = values if name in self._names else []
        if name in _CREDENTIALS:
            found = [(name, each, spelling.credentials(each)) for _, _, each in found]
        if name == b"header:cookie" and self._wants_cookies:
            found = found + [cookie for _, _, each in values for cookie in self._cookies(each)]
        if name == self._client_ip_header:
            number, bucket = self.client(text.strip())
            found += [(STATED_CLIENT_IP, number, bucket)] if number != UNKNOWN else []
        return found

    def _method(self, name: bytes, text: bytes) -> list[Value]:
        method = text.upper()
        return [(name, method, method)]

    def _host(self, name: bytes, text: bytes) -> list[Value]:
        host = spelling.host(text)
        return [(name, host, host)]

    def _path(self, name: bytes, target: bytes) -> list[Value]:
        found: list[Value] = []
        for path in spelling.path_readings(target, self._reads_segments):
            bucket = path.rstrip(b"/")
            if self._named_paths:
                bucket = self._named_paths.get(spelling.folded(bucket), bucket)
            found.append((name, path, bucket))
            if self._templates:
                found += self._parameters(self._templates, path)
        if self._wants_query:
            query = target.partition(b"#")[0].partition(b"?")[2].replace(b"+", b" ")
            for field in filter(None, query.split(b"&")):
                key, _, text = field.partition(b"=")
                if (key := b"query:" + unquote_to_bytes(key)) in self._names:
                    text = unquote_to_bytes(text)
                    found.append((key, text, text))
        return found

    def _inner_path(self, name: bytes, target: bytes) -> list[Value]:
        """Read another name of the path. If servers disagree on it, it is a repeated path."""
        found = self._path(b"path", target.partition(b"?")[0])
        if sum(each[0] == b"path" for each in found) == 1:
            found[0] = name, *found[0][1:]
        return found

    def _parameters(self, templates: Templates[Template], path: bytes) -> list[Value]:
        found: list[Value] = []
        for each in templates.matching(spelling.folded(path)):
            segments = path.split(b"/", len(each.segments))
            for at, name in each.parameters:
                if name in self._names:
                    found.append((each.own_name(name), segments[at], segments[at]))
        return found

    def _cookies(self, header: bytes) -> list[Value]:
        found: list[Value] = []
        for cookie in header.split(b";"):
            name, _, text = cookie.partition(b"=")
            if (name := b"cookie:" + name.strip()) in self._names:
                text = _cookie_value(text.strip())
                found.append((name, text, text))
        return found

    def _client_ip(self, name: bytes, hops: bytes) -> list[Value]:
        number, bucket = self.client(hops)
        found: list[Value] = [(CLIENT_IP, number, bucket)]
        if self._client_ip_header and self._trusted.covering(address(hops.rpartition(b",")[2])):
            found.append((_FROM_A_PROXY, b"", b""))
        return found

    def client(self, text: bytes) -> tuple[int, bytes]:
        """Return a client's address and bucket. In a list, it is the rightmost not trusted."""
        if _COMMA in text:
            hops = text.split(b",")
            number = address(hops.pop())
            while hops and self._trusted.covering(number):
                number = address(hops.pop())
        else:
            number = address(text)
        if number == UNKNOWN:
            # Whatever stands further left in a list is the client's own invention.
            return UNKNOWN, b"" if _COMMA in text or not text else b"?" + text
        shift = self._ipv4_shift if number >= IPV4 else self._ipv6_shift
        return number, (number >> shift << shift).to_bytes(17)
