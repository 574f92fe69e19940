"""Runs the applications in apps/ under real servers."""

import asyncio
from contextlib import contextmanager

import httpx

from harness.processes import ROOT, child, find_program, free_port, is_listening


@contextmanager
def web_server(folder, server, app, limiter, *more, **env):
    """Gives an HTTP client for it."""
    port = free_port()
    options = {
        "uvicorn": ["--port", port, "--no-proxy-headers"],
        "gunicorn": ["--bind", f"127.0.0.1:{port}", "--preload", "--workers", 2, "--threads", 4],
    }[server]
    env = {"LIMITER": limiter, "PYTHONPATH": str(ROOT), "HOME": str(folder), **env}
    command = [find_program(server), f"tests.client.apps.{app}", *options, *more]
    with child(command, folder / f"{server}-{port}.log", env) as running:
        running.wait_until(lambda: is_listening(port))
        no_reuse = httpx.Limits(max_keepalive_connections=0)  # so that every worker gets some
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, limits=no_reuse) as http:
            yield http


def visit(app, path="/", method="GET", **options):
    """Send one request to an ASGI application in this process."""

    async def send():
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            return await http.request(method, path, **options)

    return asyncio.run(send())


def visit_wsgi(app, path="/", method="GET", **options):
    """Send one request to a WSGI application in this process."""
    with httpx.Client(transport=httpx.WSGITransport(app), base_url="http://app") as http:
        return http.request(method, path, **options)


def statuses(app, *paths, send=visit):
    return [send(app, path).status_code for path in paths]


def shown(reply):
    """Return the name and the remainder in a response's one `RateLimit` header."""
    (line,), (_,) = reply.headers.get_list("ratelimit"), reply.headers.get_list("ratelimit-policy")
    name, remaining = line.split(";")[:2]
    return name.strip('"'), int(remaining.removeprefix("r="))


async def hello_asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"hello"})


def hello_wsgi(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]
