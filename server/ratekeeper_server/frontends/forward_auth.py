"""`/check` for Traefik and Caddy; `/auth_request`, `/refusal` and `/release` for nginx."""

from functools import lru_cache
from hashlib import blake2b
from typing import Final
from urllib.parse import unquote_to_bytes

from ratekeeper._web import page
from ratekeeper_server.decision import Decision, too_large
from ratekeeper_server.frontends.gateway import GatewayCheck, Gateways, WrongDomain
from ratekeeper_server.frontends.headers import headers_for
from ratekeeper_server.model import Response
from ratekeeper_server.notices import notice
from ratekeeper_server.rpc.http import MAX_REQUEST, Handler, OneWay, Request

_FORWARDED: Final = {
    b"x-forwarded-method": b"method",
    b"x-forwarded-host": b"host",
    b"x-forwarded-uri": b"path",
}
# nginx copies these from the check's reply itself.
_COPIED: Final = "ratelimit", "ratelimit-policy", "retry-after", "ratekeeper-degraded"
# nginx makes these pages itself.
_PLAIN: Final = {Response(status) for status in (403, 429, 503)}


class _HttpCheck(GatewayCheck):
    __slots__ = ("request",)

    request: Request

    def failed(self, reason: str) -> None:
        # The header tells this from a rule's own 503.
        self.request.respond_with_text(503, f"{reason}\n", [("Ratekeeper-Unavailable", "1")])


class _Check(_HttpCheck):
    """The gateway passes a refusal on as it is."""

    __slots__ = ()

    cannot_release = "/check (Traefik and Caddy cannot say when a request ends)"

    def answer(self, decision: Decision, lease: str) -> bool:
        headers = headers_for(decision)
        if decision.allowed:
            return self.request.respond(200, headers)
        if decision.response.drop:
            headers.append(("Ratekeeper-Drop", "1"))
        return self.request.respond(*page(decision.response, headers))


class _AuthRequest(_HttpCheck):
    """nginx takes only 2xx, 401 and 403, and keeps its connection only if there is no body."""

    __slots__ = ()

    def answer(self, decision: Decision, lease: str) -> bool:
        headers = headers_for(decision)
        if decision.allowed:
            return self.request.respond(
                204, [*headers, ("Ratekeeper-Lease", lease)] if lease else headers
            )
        response = decision.response
        if response.drop:
            refusal = "drop"
        elif decision.limit is None or response in _PLAIN:
            refusal = str(response.status)
        else:
            refusal = f"/refusal/{self.request.rest.decode('latin-1')}/{_page_id(response)}"
        copied = [each for each in headers if each[0].lower() in _COPIED]
        return self.request.respond(403, [*copied, ("Ratekeeper-Refusal", refusal)])


@lru_cache(maxsize=16_384)
def _page_id(response: Response) -> str:
    return blake2b(repr(response).encode(), digest_size=8).hexdigest()


class ForwardAuth:
    def __init__(self, gateways: Gateways) -> None:
        self._gateways = gateways
        self.routes: dict[str, Handler] = {
            "check": lambda request: self._check(_Check(), request),
            "auth_request": lambda request: self._check(_AuthRequest(), request),
            "refusal": self._refusal,
            "release": OneWay(gateways.engine.release),
        }

    def _check(self, check: _HttpCheck, request: Request) -> None:
        check.request = request
        if request.is_too_large:
            check.answer(too_large(f"{MAX_REQUEST} bytes"), "")
            return
        pairs, hops, has_path = [], [], False
        for name, value in request.headers:
            name = name.lower()
            if name == b"x-forwarded-for":
                hops.append(value)
            elif name in _FORWARDED:
                pairs.append((_FORWARDED[name], value))
                has_path |= name == b"x-forwarded-uri"
            else:
                pairs.append((b"header:" + name, value))
        pairs.append((b"client_ip", b",".join(hops)))
        if not (hops and has_path):
            header = "X-Forwarded-Uri" if hops else "X-Forwarded-For"
            notice(f"a check came without {header}; limits that need it will not work as meant")
        try:
            self._gateways.check(check, unquote_to_bytes(request.rest), pairs)
        except WrongDomain as error:
            request.respond_with_text(404, f"{error}\n")

    def _refusal(self, request: Request) -> None:
        """A rule's own response. Fetching it charges nothing."""
        name, _, wanted = request.rest.rpartition(b"/")
        try:
            responses = self._gateways.domain(unquote_to_bytes(name)).responses
        except WrongDomain:
            responses = frozenset()
        # After a reload it may be gone.
        response = next((r for r in responses if _page_id(r).encode() == wanted), Response())
        request.respond(
            *page(response, [h for h in response.headers if h[0].lower() not in _COPIED])
        )
