"""The application, which records every request that reaches it. It runs as its own process.

Behind a gateway it checks nothing. Otherwise it asks through one client for its whole life.
"""

import argparse
import asyncio
import json
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict
from functools import partial
from time import monotonic
from typing import Any, TextIO

import uvicorn

from chaos.sites.plan import DOMAIN, ESTIMATE, TRUE_COST, Arrival
from ratekeeper import AsyncClient, Client, RateLimited
from ratekeeper.asgi import Scope, scope_attributes

_EXPORT_SECONDS = 0.15  # This is long enough for the visitors to want more slots than there are.

# A guard raises RateLimited, or gives whether a failure policy has let the request in.
type _Guard = Callable[[Scope], AbstractAsyncContextManager[bool]]


@asynccontextmanager
async def _unguarded(scope: Scope) -> AsyncIterator[bool]:
    yield False


def _holding(client: Client | AsyncClient, scope: Scope) -> Any:
    return client.hold(scope_attributes(scope, ()), ESTIMATE, estimate=_is_settled(scope))


def _is_settled(scope: Scope) -> bool:
    return bool(scope["path"] == "/generate")


@asynccontextmanager
async def _in_the_loop(client: AsyncClient, scope: Scope) -> AsyncIterator[bool]:
    async with _holding(client, scope) as decision:
        yield decision.degraded
        if _is_settled(scope):
            await client.settle(decision, TRUE_COST)


@asynccontextmanager
async def _in_threads(
    client: Client, threads: ThreadPoolExecutor, scope: Scope
) -> AsyncIterator[bool]:
    run = partial(asyncio.get_running_loop().run_in_executor, threads)
    holding = _holding(client, scope)
    decision = await run(holding.__enter__)
    try:
        yield decision.degraded
        if _is_settled(scope):
            await run(client.settle, decision, TRUE_COST)
    finally:
        await run(holding.__exit__, None, None, None)


async def _serve(guard: _Guard, log: TextIO, scope: Scope, receive: Any, send: Any) -> None:
    status = 200
    try:
        async with guard(scope) as is_degraded:
            came = monotonic()
            if scope["path"] == "/export":
                await asyncio.sleep(_EXPORT_SECONDS)
            visit = dict(scope["headers"]).get(b"x-visit", b"").decode()
            print(json.dumps(asdict(Arrival(visit, came, monotonic(), is_degraded))), file=log)
    except RateLimited as refusal:
        status = refusal.decision.response.status if refusal.decision.response else 429
    headers = [(b"content-length", b"0")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("arrivals", help="the file to write")
    parser.add_argument("--client", choices=["Client", "AsyncClient"])
    parser.add_argument("--addresses")
    parser.add_argument("--timeout", type=float)
    options = parser.parse_args()

    guard: _Guard = _unguarded
    terms = {"address": options.addresses, "domain": DOMAIN, "timeout": options.timeout}
    if options.client == "Client":
        guard = partial(_in_threads, Client(**terms), ThreadPoolExecutor(32))
    elif options.client:
        guard = partial(_in_the_loop, AsyncClient(**terms))
    with open(options.arrivals, "w", buffering=1) as log:
        uvicorn.run(
            partial(_serve, guard, log),
            port=options.port,
            interface="asgi3",
            lifespan="off",
            proxy_headers=False,
            log_level="warning",
            timeout_keep_alive=600,  # A gateway must not meet a connection that is just closing.
            timeout_graceful_shutdown=1,
        )


if __name__ == "__main__":
    main()
