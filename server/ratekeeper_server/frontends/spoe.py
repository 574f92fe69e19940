"""HAProxy: checks and reports over SPOE, and the ends of requests from its log."""

import asyncio
import re
from collections.abc import Callable, Iterator
from itertools import chain
from math import inf
from typing import Final

from ratekeeper.shared.pages import page
from ratekeeper_server import notices
from ratekeeper_server.frontends.forwarded import AttributeNames, read_headers
from ratekeeper_server.frontends.headers import headers_for
from ratekeeper_server.frontends.reported_costs import reported_costs
from ratekeeper_server.limiter import (
    ABANDONED,
    Abilities,
    Limiter,
    Reason,
    Request,
    UnknownDomain,
    Verdict,
    complete_part,
)
from ratekeeper_server.limiter.tickets import split_token, ticket_token
from ratekeeper_server.limiter.verdict import refusal
from ratekeeper_server.model import Response
from ratekeeper_server.rpc.spop import LogLine, Notice, read_text
from ratekeeper_server.rpc.traceparent import find_traceparent
from ratekeeper_server.rules.values.attributes import Pair

_HAPROXY: Final = Abilities(name="HAProxy", keeps_order=False)
_NAMES: Final = AttributeNames({b"host": b"host"})
_VARIABLES: Final = {
    "RateLimit": "ratelimit",
    "RateLimit-Policy": "policy",
    "Ratekeeper-Degraded": "degraded",
}
_MISCONFIGURED: Final = refusal(Reason.DENIED, Response(500))
# RFC 5424: six fields, and then structured data. What follows may be an end user's text.
_LOGGED_END: Final = re.compile(
    rb'(?:\S+ ){6}\[ratekeeper lease="([\w.-]{2,})("?)'
    rb'(?: status="([-\d]+)" state="(.)."(?: cost="(?:-|([^"]*))")?)?'
)


class _Replier:
    """Answers with the variables that the example's configuration reads."""

    __slots__ = ("notice",)

    def __init__(self, notice: Notice) -> None:
        self.notice = notice

    @property
    def traceparent(self) -> bytes:
        """The header among the end user's, or else an argument of that name."""
        arguments = self.notice.arguments
        blocks = [value for name, value in arguments if name == b"headers"]
        return find_traceparent(chain(*map(_headers_in, blocks), arguments))

    def reply(self, verdict: Verdict) -> bool:
        headers = headers_for(verdict)
        variables: list[tuple[str, bytes | int]]
        if verdict.allowed:
            variables = [(_VARIABLES[name], value.encode()) for name, value in headers]
            variables.append(("verdict", b"allow"))
            if verdict.token:
                variables.append(("lease", verdict.token.encode()))
        elif verdict.response.drop:
            variables = [("verdict", b"drop")]
        else:
            status, fields, body = page(verdict.response, headers)
            lines = "".join(f"{name}: {value}\n" for name, value in fields).encode()
            variables = [
                ("verdict", b"refuse"),
                ("status", status),
                ("headers", lines),
                ("body", body),
            ]
        return self.notice.answer(variables)

    def fail(self, reason: str) -> None:
        self.notice.answer(())  # HAProxy then acts as if we had not answered.

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """SPOP cannot say."""


class _ReportReplier(_Replier):
    """Takes the ticket out of HAProxy's variable, so that its log does not report again."""

    __slots__ = ("_lease",)

    def __init__(self, notice: Notice, lease: bytes) -> None:
        super().__init__(notice)
        self._lease = lease

    def reply(self, verdict: Verdict) -> bool:
        return self.notice.answer([("lease", self._lease)])


def handle(limiter: Limiter, message: Notice | LogLine) -> None:
    """Act on what HAProxy has sent by TCP: a check, a report, or a line of its log."""
    if not isinstance(message, Notice):
        _finish_logged(limiter, message)
    elif message.name == b"report":
        _report(limiter, message)
    else:
        _check(limiter, message)


def _check(limiter: Limiter, notice: Notice) -> None:
    """Decide a message with `domain`, `client_ip`, `headers` (req.hdrs_bin) and any attributes."""
    replier = _Replier(notice)
    domain, peer = b"", b"127.0.0.1"  # No address means a Unix socket.
    pairs: list[Pair] = []
    hops: list[bytes] = []
    for name, value in notice.arguments:
        if name == b"domain":
            domain = value
        elif name == b"client_ip":
            peer = value
        elif name == b"headers":
            try:
                attributes, hops = read_headers(_headers_in(value), _NAMES)
            except IndexError, ValueError:  # The value is not req.hdrs_bin.
                replier.reply(_MISCONFIGURED)
                return
            pairs += attributes
        else:
            pairs.append((name, value))
    pairs.append((b"client_ip", b",".join([*hops, peer])))
    try:
        limiter.check(Request(_HAPROXY, replier, domain, pairs, None, 1, inf, replier))
    except UnknownDomain:
        replier.reply(_MISCONFIGURED)


def _report(limiter: Limiter, notice: Notice) -> None:
    """Count a response that HAProxy holds back. Its slots stay taken, since its body is to come."""
    arguments = dict(notice.arguments)
    lease, ticket = split_token(arguments.get(b"lease", b""))
    status, cost = arguments.get(b"status", b""), arguments.get(b"cost", b"")
    replier = _ReportReplier(notice, lease)
    if not limiter.follow_ups.finish([ticket_token(ticket)], status, reported_costs(cost), replier):
        replier.reply(Verdict())


def _headers_in(block: bytes) -> Iterator[Pair]:
    at = 0
    while at < len(block) and block[at]:  # An empty name ends them.
        name, at = read_text(block, at)
        value, at = read_text(block, at)
        yield name, value


def _finish_logged(limiter: Limiter, line: LogLine) -> None:
    """SPOE has no event for the end of a request. The log has, however the request ends."""
    if found := _LOGGED_END.match(line):
        token, closing_quote, status, ended_by, cost = found.groups(b"")
        if not closing_quote:
            notices.notice(
                "HAProxy cut a lease short in its log, so slots stay taken; set `len 16384`"
            )
            token = complete_part(split_token(token)[0])
        if ended_by in (b"C", b"c"):  # HAProxy makes up a status for a client that left or stalled.
            status = b"%d" % ABANDONED
        limiter.follow_ups.finish([token], status, reported_costs(cost))


class LogReader(asyncio.DatagramProtocol):
    """Reads HAProxy's log when that comes by UDP."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter

    def datagram_received(self, data: bytes, address: object) -> None:
        _finish_logged(self._limiter, data)
