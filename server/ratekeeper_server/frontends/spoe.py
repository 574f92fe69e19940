"""HAProxy: checks over SPOE, and releases from its log."""

import asyncio
import re
from typing import Final

from ratekeeper._web import page
from ratekeeper_server.decision import Decision, Reason, refusal
from ratekeeper_server.engine import Engine
from ratekeeper_server.frontends.gateway import GatewayCheck, Gateways, WrongDomain
from ratekeeper_server.frontends.headers import headers_for
from ratekeeper_server.model import Response
from ratekeeper_server.notices import notice as report
from ratekeeper_server.rpc.spop import LogLine, Notice, read_text
from ratekeeper_server.store.leases import whole_holds

_VARIABLES: Final = {
    "RateLimit": "ratelimit",
    "RateLimit-Policy": "policy",
    "Ratekeeper-Degraded": "degraded",
}
_MISCONFIGURED: Final = refusal(Reason.DENIED, Response(500))
# RFC 5424: six fields, and then structured data. What follows may be an end user's text.
_LOGGED_LEASE: Final = re.compile(rb'(?:\S+ ){6}\[ratekeeper lease="([\w-]{2,})("?)')


class _Check(GatewayCheck):
    __slots__ = ("notice",)

    notice: Notice

    def answer(self, decision: Decision, lease: str) -> bool:
        headers = headers_for(decision)
        variables: list[tuple[str, bytes | int]]
        if decision.allowed:
            variables = [(_VARIABLES[name], value.encode()) for name, value in headers]
            variables.append(("verdict", b"allow"))
            if lease:
                variables.append(("lease", lease.encode()))
        elif decision.response.drop:
            variables = [("verdict", b"drop")]
        else:
            status, headers, body = page(decision.response, headers)
            lines = "".join(f"{name}: {value}\n" for name, value in headers).encode()
            variables = [
                ("verdict", b"refuse"),
                ("status", status),
                ("headers", lines),
                ("body", body),
            ]
        return self.notice.answer(variables)

    def failed(self, reason: str) -> None:
        self.notice.answer(())  # no verdict, as if we had not answered


def handle(gateways: Gateways, message: Notice | LogLine) -> None:
    """Act on what HAProxy has sent by TCP: a check, or a line of its log."""
    if isinstance(message, Notice):
        _check(gateways, message)
    else:
        _release_logged(gateways.engine, message)


def _check(gateways: Gateways, notice: Notice) -> None:
    """The arguments are `domain`, `client_ip`, `headers` (req.hdrs_bin), and any attributes."""
    check = _Check()
    check.notice = notice
    domain, peer = b"", b"127.0.0.1"  # no address means a Unix socket
    pairs: list[tuple[bytes, bytes]] = []
    hops: list[bytes] = []
    for name, value in notice.arguments:
        if name == b"domain":
            domain = value
        elif name == b"client_ip":
            peer = value
        elif name == b"headers":
            try:
                _add_headers(value, pairs, hops)
            except (IndexError, ValueError):  # it is not req.hdrs_bin
                check.answer(_MISCONFIGURED, "")
                return
        else:
            pairs.append((name, value))
    pairs.append((b"client_ip", b",".join([*hops, peer])))
    try:
        gateways.check(check, domain, pairs)
    except WrongDomain:
        check.answer(_MISCONFIGURED, "")


def _add_headers(block: bytes, pairs: list[tuple[bytes, bytes]], hops: list[bytes]) -> None:
    at = 0
    while at < len(block) and block[at]:  # an empty name ends them
        name, at = read_text(block, at)
        value, at = read_text(block, at)
        name = name.lower()
        if name == b"x-forwarded-for":
            hops.append(value)
        else:
            pairs.append((b"host" if name == b"host" else b"header:" + name, value))


def _release_logged(engine: Engine, line: LogLine) -> None:
    """SPOE has no event for the end of a request. The log has, however the request ends."""
    if found := _LOGGED_LEASE.match(line):
        lease, closing_quote = found.groups()
        if not closing_quote:
            report("HAProxy cut a lease short in its log, so slots stay taken; set `len 16384`")
            lease = whole_holds(lease)
        engine.release(lease)


class LogReader(asyncio.DatagramProtocol):
    """Reads HAProxy's log when that comes by UDP."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def datagram_received(self, data: bytes, address: object) -> None:
        _release_logged(self._engine, data)
