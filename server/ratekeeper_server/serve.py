"""Puts the parts together, and runs them until told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from contextlib import ExitStack
from functools import partial
from typing import Any, Final

import uvloop
from grpc_health.v1 import health_pb2

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.engine import Engine
from ratekeeper_server.frontends import api, envoy, envoy_json, envoy_schema, probes, spoe
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.frontends.forward_auth import ForwardAuth
from ratekeeper_server.frontends.gateway import Gateways
from ratekeeper_server.metrics import Metrics
from ratekeeper_server.rpc.grpc import GrpcServer
from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.http import HttpServer
from ratekeeper_server.rpc.listener import Listener
from ratekeeper_server.rpc.reflection import reflection
from ratekeeper_server.rpc.spop import SpopServer
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.settings import Address, Settings
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.embedded import embedded_redis
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import Script

log = logging.getLogger(__name__)

GRACE_SECONDS: Final = 6  # above the default of --max-delay


class CannotListen(Exception):
    pass


def serve(settings: Settings) -> None:
    """Raises RulesError, CannotListen or StoreUnfit if the service cannot start."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    rules = LiveRules(settings.rules)
    with ExitStack() as stack:
        addresses = {"gRPC": settings.grpc, "HTTP": settings.http, "SPOE": settings.spoe}
        sockets = {
            name: stack.enter_context(_listen(address, f"--{name.lower()}"))
            for name, address in addresses.items()
            if address
        }
        url = settings.redis
        if url == "embedded":
            url = stack.enter_context(embedded_redis(settings.data_dir))
            log.info("the embedded Redis keeps its data in %s", settings.data_dir.resolve())
        uvloop.run(_run(settings, rules, url, sockets))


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


def _tune_interpreter() -> None:
    # A reload runs in a thread, and the default would let it hold up each step of a call for 5 ms.
    sys.setswitchinterval(0.0002)
    # Calls make no cycles, so the collector would mostly scan what lives for ever.
    gc.freeze()
    gc.set_threshold(50_000)


def _servers(
    settings: Settings, rules: LiveRules, store: Store, engine: Engine, health: Health
) -> dict[str, Listener[Any]]:
    extras = None
    if settings.envoy_headers or settings.envoy_metadata:
        extras = Extras(
            settings.envoy_header_names * settings.envoy_headers, settings.envoy_metadata
        )
    for_envoy = envoy.EnvoyService(rules, engine, extras, settings.max_delay, settings.envoy_shadow)
    gateways = Gateways(rules, engine, settings.max_delay)
    described = [envoy_schema.public_file(), limiter_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR]
    return {
        "gRPC": GrpcServer(
            for_envoy.methods
            | api.ApiService(rules, engine).methods
            | health.methods
            | reflection(described)
        ),
        "HTTP": HttpServer(
            ForwardAuth(gateways).routes
            | {"json": partial(envoy_json.should_rate_limit, for_envoy)}
            | probes.routes(health, Metrics(rules, engine, store).scrape)
        ),
        "SPOE": SpopServer(partial(spoe.handle, gateways)),
    }


async def _run(
    settings: Settings, rules: LiveRules, url: str, sockets: dict[str, socket.socket]
) -> None:
    store = Store(url, Script(Keys(settings.prefix, settings.secret)), settings.redis_timeout)
    engine = Engine(store)
    health = Health(["ratelimit", envoy.SERVICE, api.SERVICE])
    servers = _servers(settings, rules, store, engine, health)
    addresses = {name: Address(*bound.getsockname()[:2]) for name, bound in sockets.items()}

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, rules.reload_now)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)

    async def announce() -> None:
        while not engine.is_ready:
            await asyncio.sleep(0.005)
        health.set_serving(True)
        log.info("ready: %s", ", ".join(f"{name} on {at}" for name, at in addresses.items()))

    async def serve_until_stopped() -> None:
        announcing = asyncio.create_task(announce())
        await stopping.wait()
        log.info("stopping")
        announcing.cancel()
        health.close()
        await asyncio.gather(*[servers[name].stop(GRACE_SECONDS) for name in sockets])
        await engine.drain(GRACE_SECONDS)

    _tune_interpreter()
    for name, bound in sockets.items():
        await servers[name].start(bound)
    if "SPOE" in addresses:
        await loop.create_datagram_endpoint(
            partial(spoe.LogReader, engine), (addresses["SPOE"].host, addresses["SPOE"].port)
        )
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
