"""Middleware for Flask and any other WSGI application."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from typing import Any
from urllib.parse import quote_from_bytes
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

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


class RateLimitMiddleware:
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
