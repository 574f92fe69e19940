"""`/healthcheck`, `/livez` and `/metrics`."""

from collections.abc import Awaitable, Callable
from typing import Final

from prometheus_client import CONTENT_TYPE_LATEST

from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.http import Handler, Request, in_task

PUBLIC: Final = "healthcheck", "livez"  # These routes need no token.


def routes(health: Health, scrape: Callable[[], Awaitable[bytes]]) -> dict[str, Handler]:
    def healthcheck(request: Request) -> None:
        if health.serving:
            request.respond_with_text(200, "OK")
        else:
            request.respond_with_text(503, "not ready")

    async def metrics(request: Request) -> None:
        request.respond(200, [("Content-Type", CONTENT_TYPE_LATEST)], await scrape())

    return {
        "healthcheck": healthcheck,
        "livez": lambda request: request.respond_with_text(200, "OK"),
        "metrics": in_task(metrics),
    }
