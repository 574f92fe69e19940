"""One worker: puts the parts together, and runs them until told to stop."""

import asyncio
import gc
import logging
import multiprocessing
import signal
import socket
import ssl
import sys
from ctypes import Array
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from grpc_health.v1 import health_pb2

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.engine import Engine
from ratekeeper_server.frontends import api, envoy, envoy_json, envoy_schema, probes, spoe
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.frontends.forward_auth import ForwardAuth
from ratekeeper_server.frontends.gateway import Gateways
from ratekeeper_server.metrics import Metrics
from ratekeeper_server.ports import address_of
from ratekeeper_server.rpc.grpc import GrpcServer
from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.http import HttpServer
from ratekeeper_server.rpc.listener import Listener
from ratekeeper_server.rpc.reflection import reflection
from ratekeeper_server.rpc.spop import SpopServer
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.settings import Settings
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import Script

log = logging.getLogger(__name__)

GRACE_SECONDS: Final = 6  # above the default of --max-delay


@dataclass(frozen=True)
class Shared:
    """What is made before the workers are."""

    settings: Settings
    rules: LiveRules
    redis_url: str
    sockets: dict[str, list[socket.socket]]  # for each port, one for each worker
    haproxy_log: socket.socket | None
    tls: dict[str, ssl.SSLContext]
    ready: Array[Any]  # in shared memory: whether each worker has ever been


def _tune_interpreter() -> None:
    # A reload runs in a thread, and the default would let it hold up each step of a call for 5 ms.
    sys.setswitchinterval(0.0002)
    # Calls make no cycles, so the collector would mostly scan what lives for ever.
    gc.freeze()
    gc.set_threshold(50_000)


def _servers(
    settings: Settings, rules: LiveRules, store: Store, engine: Engine, health: Health
) -> dict[str, Listener[Any]]:
    token, extras = settings.token.encode(), None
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
            | reflection(described),
            token,
            settings.max_connection_age,
            engine.is_overloaded,
        ),
        "HTTP": HttpServer(
            ForwardAuth(gateways).routes
            | {"json": partial(envoy_json.should_rate_limit, for_envoy)}
            | probes.routes(health, Metrics(rules, engine, store).scrape),
            token,
            probes.PUBLIC,
            settings.max_connection_age,
        ),
        "SPOE": SpopServer(partial(spoe.handle, gateways)),
    }


async def run_service(shared: Shared, worker: int) -> None:
    settings, rules = shared.settings, shared.rules
    script = Script(Keys(settings.prefix, settings.secret))
    store = Store(shared.redis_url, script, settings.redis_timeout)
    engine = Engine(store)
    health = Health(["ratelimit", envoy.SERVICE, api.SERVICE])
    servers = _servers(settings, rules, store, engine, health)
    sockets = {name: each[worker] for name, each in shared.sockets.items()}
    where = ", ".join(f"{name} on {address_of(bound)}" for name, bound in sockets.items())

    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, rules.reload_now)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    if supervisor := multiprocessing.parent_process():
        loop.add_reader(supervisor.sentinel, stopping.set)

    async def announce() -> None:
        is_replacement = all(shared.ready)
        while not all(shared.ready):
            shared.ready[worker] = engine.is_ready
            await asyncio.sleep(0.005)
        health.set_serving(True)
        if worker == 0 and not is_replacement:
            log.info("ready: %s", where)

    async def serve_until_stopped() -> None:
        announcing = asyncio.create_task(announce())
        await stopping.wait()
        if supervisor:
            loop.remove_reader(supervisor.sentinel)
        log.info("stopping")
        announcing.cancel()
        health.close()
        await asyncio.gather(*[servers[name].stop(GRACE_SECONDS) for name in sockets])
        await engine.drain(GRACE_SECONDS)

    _tune_interpreter()
    for name, bound in sockets.items():
        await servers[name].start(bound, shared.tls.get(name))
    if shared.haproxy_log:
        await loop.create_datagram_endpoint(
            partial(spoe.LogReader, engine), sock=shared.haproxy_log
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
