"""`/check` for Traefik and Caddy; `/auth_request`, `/refusal` and `/release` for nginx."""

from collections.abc import Callable
from functools import lru_cache, partial
from hashlib import blake2b
from math import inf
from typing import Final
from urllib.parse import unquote_to_bytes

from ratekeeper.shared.pages import page
from ratekeeper_server.frontends.forwarded import AttributeNames, read_headers
from ratekeeper_server.frontends.headers import headers_for
from ratekeeper_server.frontends.reported_costs import reported_costs
from ratekeeper_server.limiter import Abilities, Limiter, Request, UnknownDomain, Verdict
from ratekeeper_server.limiter.tickets import split_token
from ratekeeper_server.model import Response
from ratekeeper_server.notices import notice
from ratekeeper_server.rpc import http
from ratekeeper_server.rules.values.attributes import Pair

_NAMES: Final = AttributeNames(
    {b"x-forwarded-method": b"method", b"x-forwarded-host": b"host", b"x-forwarded-uri": b"path"}
)
# nginx copies these from the check's reply itself.
_COPIED: Final = "ratelimit", "ratelimit-policy", "retry-after", "ratekeeper-degraded"
# nginx makes these pages itself.
_PLAIN: Final = {Response(status) for status in (403, 429, 503)}


class _CheckReplier:
    """Answers a gateway that passes a refusal on as it is."""

    __slots__ = ("request",)

    abilities = Abilities(
        name="/check (Traefik and Caddy cannot say when a request ends)",
        can_release=False,
        can_report=False,
        keeps_order=False,
    )

    def __init__(self, request: http.Request) -> None:
        self.request = request

    def reply(self, verdict: Verdict) -> bool:
        headers = headers_for(verdict)
        if verdict.allowed:
            return self.request.respond(200, headers)
        if verdict.response.drop:
            headers += (("Ratekeeper-Drop", "1"),)
        return self.request.respond(*page(verdict.response, headers))

    def fail(self, reason: str) -> None:
        # The header tells this from a rule's own 503.
        self.request.respond_with_text(503, f"{reason}\n", [("Ratekeeper-Unavailable", "1")])

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """HTTP/1.1 cannot say."""


class _AuthRequestReplier(_CheckReplier):
    """Answers nginx. It takes only 2xx, 401 and 403, and closes its connection after a body."""

    __slots__ = ()

    abilities = Abilities(name="nginx", keeps_order=False)

    def reply(self, verdict: Verdict) -> bool:
        headers = headers_for(verdict)
        if verdict.allowed:
            if verdict.token:
                headers += (("Ratekeeper-Lease", verdict.token),)
            return self.request.respond(204, headers)
        response = verdict.response
        if response.drop:
            refusal = "drop"
        elif verdict.limit is None or response in _PLAIN:
            refusal = str(response.status)
        else:
            refusal = f"/refusal/{self.request.rest.decode('latin-1')}/{_page_id(response)}"
        copied = [each for each in headers if each[0].lower() in _COPIED]
        return self.request.respond(403, [*copied, ("Ratekeeper-Refusal", refusal)])


class _ReportReplier(_CheckReplier):
    """Tells nginx that its report is done, so that it may read the connection's next request."""

    __slots__ = ()

    def reply(self, verdict: Verdict) -> bool:
        return self.request.respond(204)

    def fail(self, reason: str) -> None:
        self.request.respond(204)  # An error could only run one of the site's error pages.


@lru_cache(maxsize=16_384)
def _page_id(response: Response) -> str:
    return blake2b(repr(response).encode(), digest_size=8).hexdigest()


class ForwardAuth:
    """The routes that gateways call by HTTP."""

    def __init__(self, limiter: Limiter) -> None:
        self._limiter = limiter
        self.routes: dict[str, http.Handler] = {
            "check": partial(self._check, _CheckReplier),
            "auth_request": partial(self._check, _AuthRequestReplier),
            "refusal": self._refusal,
            "release": http.OneWay(self._release),
        }

    def _check(self, kind: type[_CheckReplier], request: http.Request) -> None:
        replier = kind(request)
        if request.is_too_large:
            return self._limiter.refuse_too_large(replier, f"{http.MAX_REQUEST} bytes")
        pairs, hops = read_headers(request.headers, _NAMES)
        domain = request.rest
        if domain.find(b"%") >= 0:
            domain = unquote_to_bytes(domain)
        if not hops or b"path" not in dict(pairs):
            self._notice_missing_headers(domain, dict(pairs), bool(hops))
        pairs.append((b"client_ip", b",".join(hops)))
        try:
            self._limiter.check(
                Request(kind.abilities, replier, domain, pairs, None, 1, inf, request)
            )
        except UnknownDomain as error:
            request.respond_with_text(404, f"{error}\n")

    def _notice_missing_headers(
        self, domain: bytes, sent: dict[bytes, bytes], has_address: bool
    ) -> None:
        """Warn of a missing X-Forwarded header, but only if the domain's rules need it."""
        if not (reads := self._limiter.reads(domain)):
            return
        needed = reads.needed
        if sent.get(b"method") == b"OPTIONS":  # It may be counted by its address.
            needed |= {b"client_ip"}.intersection(reads.names)
        for header, name, is_sent in (
            ("X-Forwarded-For", b"client_ip", has_address),
            ("X-Forwarded-Uri", b"path", b"path" in sent),
        ):
            if name in needed and not is_sent:
                notice(f"a check came without {header}; limits that need it will not work as meant")

    def _release(self, token: bytes, headers: list[Pair], request: http.Request | None) -> None:
        """End a request: free its slots, and report its response. Only a report is waited for."""
        fields = {name.lower(): value for name, value in headers}
        status, cost = fields.get(b"ratekeeper-status", b""), fields.get(b"ratekeeper-cost", b"")
        _, ticket = split_token(token)
        replier = _ReportReplier(request) if request and ticket else None
        is_under_way = self._limiter.follow_ups.finish(
            [token], status, reported_costs(cost), replier
        )
        if request and not (replier and is_under_way):
            request.respond(204)

    def _refusal(self, request: http.Request) -> None:
        """Send a rule's own response. Fetching it charges nothing."""
        name, _, wanted = request.rest.rpartition(b"/")
        responses = self._limiter.responses(unquote_to_bytes(name))
        # After a reload it may be gone.
        response = next((r for r in responses if _page_id(r).encode() == wanted), Response())
        request.respond(
            *page(response, [h for h in response.headers if h[0].lower() not in _COPIED])
        )
