"""Middleware for Flask and any other WSGI application."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import quote_from_bytes
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratekeeper._responses import COST_HEADER, UNREPORTED, costs_in, reporting
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._sync import Client
from ratekeeper._types import Attributes, Decision, RateLimited
from ratekeeper._web import Options, refusal_page, request_attributes
from ratekeeper.shared.pages import status_phrase


def _raw(text: str) -> bytes:
    return text.encode("latin-1", "backslashreplace")  # WSGI's strings stand for bytes


def environ_attributes(
    environ: WSGIEnvironment, headers: Collection[str] | None = None
) -> Attributes:
    """What the middleware sends for a request. Header names are in lower case."""
    path = _raw(environ.get("SCRIPT_NAME", "") + environ.get("PATH_INFO", ""))
    target = quote_from_bytes(path).encode()
    if query := environ.get("QUERY_STRING"):
        target += b"?" + _raw(query)
    fields = [
        (key.removeprefix("HTTP_").replace("_", "-").lower(), _raw(value))
        for key, value in environ.items()
        if key.startswith("HTTP_") or key == "CONTENT_TYPE"
    ]
    peer = environ.get("REMOTE_ADDR")
    return request_attributes(peer, environ["REQUEST_METHOD"], target, fields, headers)


class _Body:
    """Keeps the slot until the server is done with the response."""

    def __init__(self, chunks: Iterable[bytes], held: ExitStack) -> None:
        self._chunks = chunks
        self.close = held.close

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)


class _Reporter:
    """Reports one response for the limiters within it, and strips its Ratekeeper-Cost header.

    An application may change its status until the first byte of the body, so the report is made
    then. The user has got nothing yet, so their next request cannot beat it.
    """

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self._unreported: list[tuple[Client, Decision]] = []
        self._status: int | None = None
        self._stated: list[str] = []

    def run(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        # An application that echoes or forwards headers must not turn the user's into its own.
        environ.pop("HTTP_RATEKEEPER_COST", None)
        environ[UNREPORTED] = self._unreported
        try:
            chunks = app(environ, self._start)
        except Exception:
            self._report(500)
            raise
        finally:
            environ.pop(UNREPORTED, None)  # An outer layer may run the same environ again.
        if not self._unreported:
            return chunks
        closing = ExitStack()
        if hasattr(chunks, "close"):
            closing.callback(chunks.close)
        closing.callback(lambda: self._report(self._status))  # A server need not read the body.
        return _Body(self._reported(chunks), closing)

    def _start(self, status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
        self._status = int(status[:3])
        self._stated = [value for name, value in headers if name.lower() == COST_HEADER]
        others = [each for each in headers if each[0].lower() != COST_HEADER]
        write = self._start_response(status, others, *exc_info)

        def write_on(chunk: bytes) -> object:
            self._report(self._status)
            return write(chunk)

        return write_on

    def _reported(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                self._report(self._status)
                yield chunk
        except Exception:
            self._report(500)
            raise
        self._report(self._status)

    def _report(self, status: int | None) -> None:
        while status and self._unreported:
            client, decision = self._unreported.pop()
            costs = costs_in(self._stated)
            with reporting(decision, costs):
                client.report(decision, status, costs)


class RateLimitMiddleware:
    """Checks each request against the domain's rules, and reports how its response turned out."""

    def __init__(
        self,
        app: WSGIApplication,
        client: Client | None = None,
        *,
        attributes: Callable[[WSGIEnvironment], Attributes] | None = None,
        headers: Collection[str] | None = None,
        shedder: Shedder | None = None,
        priority: Callable[[WSGIEnvironment], Priority | None] | None = None,
    ) -> None:
        """The options are those of ratekeeper.asgi.RateLimitMiddleware."""
        if client is not None and not isinstance(client, Client):
            raise TypeError("a WSGI application needs a Client")
        self._app = app
        self._options = Options(
            client, attributes=attributes, headers=headers, shedder=shedder, priority=priority
        )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # Without a client, the Ratekeeper-Cost header is left for a gateway to read.
        if not self._options.client or UNREPORTED in environ:
            return self._limit(environ, start_response)
        return _Reporter(start_response).run(self._limit, environ)

    def _limit(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        options = self._options
        if (shed := options.shed(environ, environ["REQUEST_METHOD"])) is not None:
            return _refuse(start_response, shed)

        added: dict[str, str] = {}
        with ExitStack() as held:
            must_wait = bool(options.shedder)
            if options.shedder:  # from here, since the thread is busy while it asks, too
                held.enter_context(options.shedder.working())
            if options.client:
                sent = options.attributes(environ, environ_attributes(environ, options.headers))
                try:
                    decision = held.enter_context(options.client.hold(sent))
                except RateLimited as refusal:
                    return _refuse(start_response, refusal.decision)
                if decision._ticket:
                    environ[UNREPORTED].append((options.client, decision))
                added, must_wait = decision.headers(), must_wait or bool(decision._lease)

            def start(status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
                return start_response(status, [*headers, *added.items()], *exc_info)

            chunks = self._app(environ, start)
            if not must_wait:
                return chunks  # unwrapped, so that the server can still use sendfile
            if hasattr(chunks, "close"):
                held.callback(chunks.close)
            return _Body(chunks, held.pop_all())


def _refuse(start_response: StartResponse, decision: Decision) -> list[bytes]:
    status, headers, body = refusal_page(decision)
    start_response(f"{status} {status_phrase(status)}", headers)
    return [body]
