"""The HTTP port."""

from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ratekeeper_server.frontends import envoy_json
from ratekeeper_server.frontends.envoy import EnvoyService
from ratekeeper_server.rpc.health import Health


def http_app(
    envoy: EnvoyService, health: Health, scrape: Callable[[], Awaitable[bytes]]
) -> Starlette:
    async def healthcheck(_: Request) -> Response:
        return PlainTextResponse("OK") if health.serving else PlainTextResponse("not ready", 503)

    async def livez(_: Request) -> Response:
        return PlainTextResponse("OK")

    async def metrics(_: Request) -> Response:
        return Response(await scrape(), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            Route("/json", partial(envoy_json.should_rate_limit, envoy), methods=["POST"]),
            Route("/healthcheck", healthcheck),
            Route("/livez", livez),
            Route("/metrics", metrics),
        ]
    )
