"""Middleware for Flask and any other WSGI application."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from ratekeeper import _cors
from ratekeeper._callbacks import refuse_async
from ratekeeper._environ import read_environ
from ratekeeper._layers import own_prefix
from ratekeeper._passage import PASSAGE, Passage, Passed
from ratekeeper._request_attributes import cap_of, wanted_by
from ratekeeper._responses import COST_HEADER, reporting
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._sync import Client
from ratekeeper._tightest import LIMIT_HEADERS, tightest_headers, with_tighter
from ratekeeper._types import Attributes, Decision, RateLimited
from ratekeeper._web import Headers, Options, refusal_page
from ratekeeper.shared.pages import status_phrase


def environ_attributes(
    environ: WSGIEnvironment, headers: Collection[str] | None = None
) -> Attributes:
    """Return a request's attributes, for a check that you make yourself.

    They are `client_ip`, `method`, `host`, `path` and each `header:NAME`.

    headers: the names of the only headers to include. By default all are, cookies and credentials
        too.
    """
    return read_environ(environ, wanted_by(None, cap_of(headers)))


class _Body:
    """Keeps the slot until the server is done with the response."""

    def __init__(self, chunks: Iterable[bytes], held: ExitStack) -> None:
        self._chunks = chunks
        self.close = held.close

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._chunks)


class _Reporter:
    """Reports one response for the limiters within it, sets its headers and strips its costs.

    An application may change its status until the first byte of the body, so the report is made
    then. The user has got nothing yet, so their next request cannot beat it.
    """

    __slots__ = ("_passage", "_start_response", "_stated", "_status", "_write")

    def __init__(self, start_response: StartResponse) -> None:
        self._start_response = start_response
        self._passage = Passage()
        self._status = ""
        self._stated: list[str] = []

    def run(self, app: WSGIApplication, environ: WSGIEnvironment) -> Iterable[bytes]:
        # An application that echoes or forwards headers must not turn the user's into its own.
        environ.pop("HTTP_RATEKEEPER_COST", None)
        environ[PASSAGE] = self._passage
        try:
            chunks = app(environ, self._start)
        except Exception:
            self._report("500")
            raise
        finally:
            environ.pop(PASSAGE, None)  # An outer layer may run the same environ again.
        for check in self._passage.passed:
            if check.decision._ticket:
                return self._reporting_body(chunks)
        return chunks

    def _reporting_body(self, chunks: Iterable[bytes]) -> _Body:
        closing = ExitStack()
        if hasattr(chunks, "close"):
            closing.callback(chunks.close)
        closing.callback(lambda: self._report(self._status))  # A server need not read the body.
        return _Body(self._reported(chunks), closing)

    def _start(self, status: str, headers: Headers, *exc_info: Any) -> Any:
        self._status, self._stated = status, []
        others, has_limit = [], False
        for header in headers:
            name = header[0].lower()
            if name == COST_HEADER:
                self._stated.append(header[1])
            else:
                others.append(header)
                has_limit = has_limit or name in LIMIT_HEADERS
        ours = tightest_headers(self._passage.decisions)
        others = with_tighter(others, ours) if has_limit else others + ours
        self._write = self._start_response(status, others, *exc_info)
        return self._write_on

    def _write_on(self, chunk: bytes) -> object:
        self._report(self._status)
        return self._write(chunk)

    def _reported(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                self._report(self._status)
                yield chunk
        except Exception:
            self._report("500")
            raise
        self._report(self._status)

    def _report(self, status: str) -> None:
        if status:
            for client, decision, costs in self._passage.reports(self._stated):
                with reporting():
                    client.report(decision, int(status[:3]), costs)


class RateLimitMiddleware:
    """Checks each request against the domain's rules, and reports how its response turned out.

    It answers a refused request itself, and adds the RateLimit headers to the other responses. For
    a limit on a single Django view, use ratekeeper.django.ratelimit.
    """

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
        """Wrap a WSGI application.

        client: the Client that checks each request. Without one, the middleware only sheds load.
        attributes: a function of the environ that returns more attributes, such as the user.
        headers: the names of the only headers that may be sent. By default, those that the rules
            read are sent.
        shedder: drops requests with 503 while this process is overloaded, before they are checked.
        priority: a function of the environ that ranks a request for the shedder. By default, or if
            it returns None, the method makes a request a read or a write.

        Raises ValueError with neither a client nor a shedder, and TypeError for the wrong kind of
        client or function.
        """
        if client is not None and not isinstance(client, Client):
            raise TypeError("a WSGI application needs a Client")
        refuse_async(attributes, "a WSGI application's `attributes`")
        self._app, self._attributes = app, attributes
        self._options = Options(client, headers=headers, shedder=shedder, priority=priority)
        prefix = own_prefix(app)
        self._read = partial(read_environ, own_prefix=prefix) if prefix else read_environ

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # Without a client, the Ratekeeper-Cost header is left for a gateway to read.
        if not self._options.client or PASSAGE in environ:
            return self._limit(environ, start_response)
        return _Reporter(start_response).run(self._limit, environ)

    def _limit(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        options = self._options
        if not options.shedder:
            return self._check(environ, start_response)
        if (shed := options.shed(environ, environ["REQUEST_METHOD"])) is not None:
            return self._refuse(environ, start_response, shed)
        held = ExitStack()
        held.enter_context(options.shedder.working())  # The thread is busy while it asks, too.
        app = self._check if options.client else self._app
        return _run_holding(held, app, environ, start_response)

    def _check(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        options = self._options
        client = options.client
        assert client
        passage: Passage = environ[PASSAGE]
        own = self._attributes(environ) if self._attributes else None
        sent, more = passage.rule_check(client, self._read, environ, options.cap, own)
        holding = client._hold(sent, 1, None, None, False, None, more)
        try:
            decision = holding.__enter__()
        except RateLimited as refusal:
            passage.decisions.append(refusal.decision)
            return self._refuse(environ, start_response, refusal.decision)
        passage.add(Passed(client, decision, True, own))
        if decision._lease:
            held = ExitStack()
            held.push(holding)
            return _run_holding(held, self._app, environ, start_response)
        holding.__exit__(None, None, None)
        return self._app(environ, start_response)  # Unwrapped, it can still go by sendfile.

    def _refuse(
        self, environ: WSGIEnvironment, start_response: StartResponse, decision: Decision
    ) -> list[bytes]:
        status, headers, body = _cors.for_wsgi(self._app, environ, refusal_page(decision))
        start_response(f"{status} {status_phrase(status)}", headers)
        return [body]


def _run_holding(
    held: ExitStack, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse
) -> _Body:
    """Run an application, and let go of what is held once it fails or its response is closed."""
    with held:
        chunks = app(environ, start_response)
        if hasattr(chunks, "close"):
            held.callback(chunks.close)
        return _Body(chunks, held.pop_all())
