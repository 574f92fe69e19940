"""Makes the attributes of a web request, of which only what the rules read leaves the process."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, Final
from urllib.parse import unquote_to_bytes

from ratekeeper._reads import Names

type Cap = frozenset[str] | None
"""A cap has the names of the only headers that may be sent. If it is None, any may."""

INNER_PATH: Final = "inner path"
# The service also reads each part of a header that a server may have joined with commas.
_JOIN: Final = re.compile(rb",(?! )")


def cap_of(headers: Collection[str] | None) -> Cap:
    """Read the adapters' option `headers`."""
    if isinstance(headers, str):
        raise TypeError("`headers` is a list of names")
    return None if headers is None else frozenset(name.lower() for name in headers)


class Wanted:
    """The parts of a request that are sent under one version of the rules, within a cap."""

    def __init__(self, names: Names, cap: Cap) -> None:
        def is_read(name: str) -> bool:
            return names is None or name in names

        self.path = is_read("path")
        # A service that does not ask for the inner paths would not understand them.
        self.inner_paths = names is not None and INNER_PATH in names
        self._method, self._host = is_read("method"), is_read("host")
        self._client_ip = is_read("client_ip")
        self._query = None if names is None else _encoded(_of_kind(names, "query:"))
        self._cookies: frozenset[bytes] = frozenset()
        self._headers = cap
        if names is not None:
            read = frozenset(name.lower() for name in _of_kind(names, "header:"))
            self._headers = read if cap is None else read & cap
            if cap is None or "cookie" in cap:
                self._cookies = _encoded(_of_kind(names, "cookie:"))

        # These map the headers to look at, as ASGI and WSGI spell them, to their names.
        self.asgi_headers: dict[bytes, str] | None = None
        self.wsgi_headers: dict[str, str] | None = None
        if self._headers is not None:
            uses = {"host": self._host, "x-forwarded-for": self._client_ip, "cookie": self._cookies}
            needed = sorted(self._headers | {name for name, is_used in uses.items() if is_used})
            self.asgi_headers = {name.encode(): name for name in needed}
            self.wsgi_headers = {_environ_key(name): name for name in needed}

    def attributes(
        self, peer: str | None, method: str, headers: Iterable[tuple[str, bytes]]
    ) -> dict[str, Any]:
        """Return all the attributes but the path. Header names are in lower case."""
        sent: dict[str, Any] = {}
        hops = b""
        for name, value in headers:
            if name == "x-forwarded-for":
                hops += value + b","
            elif name == "host" and self._host:
                sent.setdefault("host", []).append(value)
            if self._headers is None or name in self._headers:
                sent.setdefault(f"header:{name}", []).append(value)
            elif name == "cookie" and (cookies := self._cookies_in(value)):
                sent.setdefault("header:cookie", []).append(cookies)
        if self._client_ip:
            # The service reads this from the right, so the header counts only behind a trusted
            # peer. A peer without an address is on a Unix socket.
            sent["client_ip"] = hops + (peer or "127.0.0.1").encode()
        if self._method:
            sent["method"] = method
        return sent

    def target(self, path: bytes, query: bytes) -> bytes:
        """Return the attribute `path`, with the fields of the query that the rules read."""
        if query and self._query is not None:
            fields = query.split(b"&") if self._query else ()
            query = b"&".join([each for each in fields if _field_name(each) in self._query])
        return path + b"?" + query if query else path

    def _cookies_in(self, header: bytes) -> bytes:
        kept = []
        for cookie in header.strip().split(b";"):
            if _cookie_name(cookie) in self._cookies:
                kept.append(cookie)
            elif b"," in cookie:
                kept += [
                    each for each in _JOIN.split(cookie) if _cookie_name(each) in self._cookies
                ]
        # The last semicolon keeps the service from trimming the last value differently.
        return b";".join([*kept, b""])


wanted_by: Final = lru_cache(maxsize=256)(Wanted)


def _of_kind(names: Iterable[str], prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _encoded(names: Iterable[str]) -> frozenset[bytes]:
    return frozenset(name.encode() for name in names)


def _environ_key(header: str) -> str:
    key = header.upper().replace("-", "_")
    return key if key == "CONTENT_TYPE" else f"HTTP_{key}"


def _field_name(field: bytes) -> bytes:
    name = field.partition(b"=")[0].partition(b"#")[0].replace(b"+", b" ")
    return unquote_to_bytes(name) if b"%" in name else name


def _cookie_name(cookie: bytes) -> bytes:
    return cookie.partition(b"=")[0].strip()
