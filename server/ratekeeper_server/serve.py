"""Puts the parts together, and runs them until told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Final

import uvicorn
import uvloop
from grpc_health.v1 import health_pb2

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.engine import Engine
from ratekeeper_server.frontends import api, envoy, envoy_schema
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.frontends.http import http_app
from ratekeeper_server.metrics import Metrics
from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.reflection import reflection
from ratekeeper_server.rpc.server import Server
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.settings import Address, Settings
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.embedded import embedded_redis
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import Script

log = logging.getLogger(__name__)

GRACE_SECONDS: Final = 5


class CannotListen(Exception):
    pass


def serve(settings: Settings) -> None:
    """Raises RulesError, CannotListen or StoreUnfit if the service cannot start."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    rules = LiveRules(settings.rules)
    with ExitStack() as stack:
        grpc = stack.enter_context(_listen(settings.grpc, "--grpc"))
        http = stack.enter_context(_listen(settings.http, "--http"))
        url = settings.redis
        if url == "embedded":
            url = stack.enter_context(embedded_redis(settings.data_dir))
            log.info("the embedded Redis keeps its data in %s", settings.data_dir.resolve())
        uvloop.run(_run(settings, rules, url, grpc, http))


def _listen(address: Address, option: str) -> socket.socket:
    try:
        is_ipv6 = ":" in address.host
        return socket.create_server(
            address,
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=address.host == "::",
        )
    except OSError as error:
        raise CannotListen(f"cannot listen on {address} ({option}): {error.strerror}") from None


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are ours


def _tune_interpreter() -> None:
    # A reload runs in a thread, and the default would let it hold up each step of a call for 5 ms.
    sys.setswitchinterval(0.0002)
    # Calls make no cycles, so the collector would mostly scan what lives for ever.
    gc.freeze()
    gc.set_threshold(50_000)


async def _run(
    settings: Settings, rules: LiveRules, url: str, grpc: socket.socket, http: socket.socket
) -> None:
    store = Store(url, Script(Keys(settings.prefix, settings.secret)), settings.redis_timeout)
    engine = Engine(store)
    wanted = settings.envoy_headers, settings.envoy_metadata
    extras = Extras(*wanted) if any(wanted) else None
    service = envoy.EnvoyService(rules, engine, extras, settings.max_delay)
    health = Health(["ratelimit", envoy.SERVICE, api.SERVICE])
    described = reflection(
        [envoy_schema.public_file(), limiter_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR]
    )
    grpc_server = Server(
        service.methods | api.ApiService(rules, engine).methods | health.methods | described
    )
    http_server = _HttpServer(
        uvicorn.Config(
            http_app(service, health, Metrics(rules, engine, store).scrape),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="error",
            timeout_keep_alive=120,  # above the gateways' own, so that they close first
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
    )

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, rules.reload_now)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)

    async def serve_until_stopped() -> None:
        await stopping.wait()
        log.info("stopping")
        announcing.cancel()
        health.close()
        http_server.should_exit = True
        await asyncio.gather(grpc_server.stop(GRACE_SECONDS), serving_http)
        await engine.drain(GRACE_SECONDS)

    async def announce() -> None:
        await engine.ready.wait()
        health.set_serving(True)
        grpc_at, http_at = (Address(*each.getsockname()[:2]) for each in (grpc, http))
        log.info("ready: gRPC on %s, HTTP on %s", grpc_at, http_at)

    _tune_interpreter()
    await grpc_server.start(grpc)
    serving_http = asyncio.create_task(http_server.serve([http]))
    announcing = asyncio.create_task(announce())
    tasks = [
        asyncio.create_task(each) for each in (engine.run(), rules.watch(), serve_until_stopped())
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await store.close()
