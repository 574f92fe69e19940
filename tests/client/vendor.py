"""A vendor's API on loopback that keeps a limit strictly, and the three ways to call it."""

import asyncio
import ssl
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import requests

from ratekeeper import AsyncClient, Client
from ratekeeper.httpx import AsyncPacedTransport, PacedTransport
from ratekeeper.requests import PacedAdapter

WAYS = "httpx", "requests", "async"
NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the usual ones is slow.


def limiter_at(stack, address, kind=Client, **options):
    limiter = kind(address, **{"domain": "test", "timeout": 10, **options})
    stack.callback(Client.close, limiter)
    return limiter


def async_http(stack, address, limit, on_failure="open", **options):
    limiter = limiter_at(stack, address, AsyncClient, on_failure=on_failure)
    inner = httpx.AsyncHTTPTransport(verify=NO_ROOTS)
    transport = AsyncPacedTransport(limiter, limit, transport=inner, **options)
    return httpx.AsyncClient(transport=transport, follow_redirects=True)


def caller(stack, way, address, limit, on_failure="open", **options):
    """Return `call(url, body)`, which posts if there is a body. Each has a limiter of its own."""
    if way == "async":
        loop = stack.enter_context(asyncio.Runner())
        http = async_http(stack, address, limit, on_failure, **options)
        stack.callback(lambda: loop.run(http.aclose()))

        async def awaited(chunks):
            for chunk in chunks:
                yield chunk

        def send(method, url, body):
            body = body if isinstance(body, bytes | None) else awaited(body)
            return loop.run(http.request(method, url, content=body))

    elif way == "httpx":
        limiter = limiter_at(stack, address, on_failure=on_failure)
        inner = httpx.HTTPTransport(verify=NO_ROOTS)
        transport = PacedTransport(limiter, limit, transport=inner, **options)
        http = stack.enter_context(httpx.Client(transport=transport, follow_redirects=True))

        def send(method, url, body):
            return http.request(method, url, content=body)

    else:
        limiter = limiter_at(stack, address, on_failure=on_failure)
        session = session_with(stack, PacedAdapter(limiter, limit, **options))

        def send(method, url, body):
            return session.request(method, url, data=body)

    return lambda url, body=None: send("POST" if body else "GET", url, body)


def session_with(stack, adapter):
    session = stack.enter_context(requests.Session())
    session.trust_env = False
    session.mount("http://", adapter)
    return session


class Arrival(NamedTuple):
    at: float
    path: str
    status: int
    body: bytes


class Vendor(ThreadingHTTPServer):
    """Answers with the (status, headers) in `script`, and then 429 only to a caller at fault.

    A caller is at fault past `count` calls in any `period`, and during a `Retry-After` of `refuse`.
    """

    request_queue_size = 128

    def __init__(self, count=10**6, period=1.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.arrivals = []
        self.script = deque()
        self.before_answer = lambda: None
        self._count, self._period = count, period
        self._refusal, self._shut_until = None, 0
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def statuses(self):
        return [each.status for each in self.arrivals]

    def refuse(self, call, seconds):
        """Refuse the call with that number, and all that come within `seconds` of it."""
        self._refusal = call, seconds

    def answer(self, path, body):
        with self._lock:
            now = time.monotonic()
            if self._refusal and self._refusal[0] == len(self.arrivals):
                self._shut_until = now + self._refusal[1]
            recent = sum(each.at > now - self._period for each in self.arrivals)
            if self.script:
                status, headers = self.script.popleft()
            elif now < self._shut_until:
                status, headers = 429, {"Retry-After": self._refusal[1]}
            elif recent >= self._count:
                status, headers = 429, {"Retry-After": self._period}
            else:
                status, headers = 200, {}
            self.arrivals.append(Arrival(now, path, status, body))
        self.before_answer()
        return status, headers

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers = self.server.answer(self.path, self._body())
        self.send_response_only(status)
        for name, value in {"Content-Length": 2, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_GET

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body
