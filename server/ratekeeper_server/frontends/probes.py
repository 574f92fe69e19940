"""`/healthcheck`, `/livez` and `/metrics`."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Final

from prometheus_client import CONTENT_TYPE_LATEST

from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.http import Handler, Request

PUBLIC: Final = "healthcheck", "livez"  # they need no token


def routes(health: Health, scrape: Callable[[], Coroutine[Any, Any, bytes]]) -> dict[str, Handler]:
    scraping: set[asyncio.Task[bytes]] = set()  # the loop keeps only weak references

    def healthcheck(request: Request) -> None:
        request.respond_with_text(*(200, "OK") if health.serving else (503, "not ready"))

    def metrics(request: Request) -> None:
        task = asyncio.create_task(scrape())
        scraping.add(task)
        task.add_done_callback(scraping.discard)
        headers = [("Content-Type", CONTENT_TYPE_LATEST)]
        task.add_done_callback(
            lambda _: task.cancelled() or request.respond(200, headers, task.result())
        )

    return {
        "healthcheck": healthcheck,
        "livez": lambda request: request.respond_with_text(200, "OK"),
        "metrics": metrics,
    }
