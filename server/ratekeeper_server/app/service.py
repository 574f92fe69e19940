"""One worker: puts the parts together, and runs them until told to stop."""

import asyncio
import gc
import logging
import mmap
import multiprocessing
import signal
import socket
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from ctypes import Array
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from grpc_health.v1 import health_pb2

from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.app.ports import address_of
from ratekeeper_server.control import doctor
from ratekeeper_server.control.accounts import Accounts
from ratekeeper_server.control.catalog import Catalog
from ratekeeper_server.control.counters import Counters
from ratekeeper_server.control.finder import Finder
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.control.health import Examiner
from ratekeeper_server.control.inline_registry import InlineRegistry
from ratekeeper_server.control.mask_writer import MaskWriter
from ratekeeper_server.control.masked_accounts import MaskedAccounts
from ratekeeper_server.control.masks import Masks
from ratekeeper_server.control.override_index import OverrideIndex
from ratekeeper_server.control.overrides import Overrides
from ratekeeper_server.control.rule_book import RuleBook
from ratekeeper_server.control.trial import Trial, trial_charges
from ratekeeper_server.control.usage import Usages
from ratekeeper_server.engine import Engine
from ratekeeper_server.frontends import admin, api, envoy, envoy_json, envoy_schema, probes, spoe
from ratekeeper_server.frontends.connect import Connect
from ratekeeper_server.frontends.envoy_extras import Extras
from ratekeeper_server.frontends.forward_auth import ForwardAuth
from ratekeeper_server.limiter import Limiter
from ratekeeper_server.limiter.account_table import AccountTable
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.monitoring import envoy_metrics
from ratekeeper_server.monitoring.metrics import Metrics
from ratekeeper_server.monitoring.refusal_log import RefusalLog
from ratekeeper_server.monitoring.reporter import Reporter
from ratekeeper_server.monitoring.state import State
from ratekeeper_server.monitoring.totals import Key, Totals
from ratekeeper_server.rpc.grpc import GrpcServer
from ratekeeper_server.rpc.health import Health
from ratekeeper_server.rpc.http import HttpServer
from ratekeeper_server.rpc.listener import Listener
from ratekeeper_server.rpc.reflection import reflection
from ratekeeper_server.rpc.spop import SpopServer
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.settings import Settings, TracingSettings
from ratekeeper_server.standby import Standby
from ratekeeper_server.store.cancelling import cancel_all
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import Script
from ratekeeper_server.tracing.checks import TracedLimiter
from ratekeeper_server.tracing.sampling import Sampler

log = logging.getLogger(__name__)

START_SECONDS: Final = 3
STANDBY_TIMEOUT: Final = 2.0
GRACE_SECONDS: Final = 6  # This is above the default of --max-delay, so delayed replies still go.


class CannotTrace(Exception):
    """The OpenTelemetry SDK cannot use one of its variables."""


@dataclass(frozen=True)
class Shared:
    """What is made before the workers are."""

    settings: Settings
    rules: LiveRules
    redis_url: str
    standby_url: str | None
    instance: str  # This tells instances apart even if they have one name.
    sockets: dict[str, list[socket.socket]]  # Each port has a socket for each worker.
    haproxy_log: socket.socket | None
    tls: dict[str, ssl.SSLContext]
    ready: Array[Any]  # This shared memory says whether each worker has ever been ready.
    totals: list[mmap.mmap]

    def close_sockets(self, but_of: int | None = None) -> None:
        """Close the sockets, but for one worker's. A port takes connections while any is open."""
        for sockets in self.sockets.values():
            for worker, bound in enumerate(sockets):
                if worker != but_of:
                    bound.close()


class _Service:
    def __init__(self, shared: Shared, worker: int, new_limiter: Callable[..., Limiter]) -> None:
        self._shared, self._worker = shared, worker
        self._sockets = {name: each[worker] for name, each in shared.sockets.items()}
        self.settings = settings = shared.settings
        self.rules = shared.rules
        self.keys = Keys(settings.prefix, settings.secret)
        script, megabytes = Script(self.keys), settings.redis_memory
        cap = None if megabytes is None else megabytes << 20
        self.store = Store(shared.redis_url, script, settings.redis_timeout, cap)
        self.fleet = Fleet(self.store)
        self.standby = None
        if shared.standby_url:
            own_store = Store(shared.standby_url, script, STANDBY_TIMEOUT)
            self.standby = Standby(own_store, self.fleet, settings.workers > 1)
            self.fleet.on_reset = self.standby.forget
        self.engine = Engine(self.store, self.standby, self.fleet)
        self.accounts = AccountTable(self.store, self.engine)
        self.overrides = OverrideTable(self.store, self.engine, self.accounts)
        self.limiter = new_limiter(
            self.rules, self.overrides, self.engine, settings.max_delay, self.accounts, self.standby
        )
        self.inline = InlineRegistry(self.store, self.engine, self.limiter.sightings)
        self.masks = Masks(self.store, self.engine)
        self.catalog = Catalog(self.rules, self.inline, self.overrides, self.accounts)
        self.mask_writer = MaskWriter(self.masks, self.catalog, self.overrides)
        self.state = State(self.engine, self.standby, self.rules, self.fleet)
        self.totals = Totals(shared.totals, worker)
        name = settings.name or f"{socket.gethostname()}:{address_of(self._sockets['gRPC']).port}"
        self.reporter = Reporter(
            self.limiter.tally,
            self.engine.stats,
            self.totals,
            RefusalLog(settings.log_refusals),
            self.fleet,
            self.rules,
            partial(self._state, name),
            self.masks,
        )
        self.health = Health(["ratelimit", envoy.SERVICE, api.SERVICE])
        self.servers = self._decision_servers() | {"admin": self._admin_server()}

    def _state(self, name: str) -> dict[str, Any]:
        """Return what this worker says of itself in each report."""
        return {
            "name": name,
            "instance": self._shared.instance,
            "worker": self._worker,
            "keys": self.keys.fingerprint,
            **self.state.reported(),
        }

    def _decision_servers(self) -> dict[str, Listener[Any]]:
        settings, rules, engine, limiter = self.settings, self.rules, self.engine, self.limiter
        token, age, extras = settings.token.encode(), settings.max_connection_age, None
        if settings.envoy_headers or settings.envoy_metadata or settings.envoy_shadow:
            names = settings.envoy_header_names if settings.envoy_headers else ()
            extras = Extras(names, settings.envoy_metadata, settings.envoy_shadow)
        for_envoy, own_api = envoy.EnvoyService(limiter, extras), api.ApiService(limiter)
        described = [envoy_schema.public_file(), limiter_pb2.DESCRIPTOR, health_pb2.DESCRIPTOR]
        methods = for_envoy.methods | own_api.methods
        methods |= self.health.methods | reflection(described)
        more = envoy_metrics.families if settings.envoy_metrics else None
        metrics = Metrics(self._summed, rules, self.store, self.state, more)
        routes = ForwardAuth(limiter).routes | probes.routes(self.health, metrics.scrape)
        routes["json"] = partial(envoy_json.should_rate_limit, for_envoy)
        routes[api.SERVICE] = Connect(own_api)
        return {
            "gRPC": GrpcServer(methods, engine, token, age, bool(settings.tracing)),
            "HTTP": HttpServer(routes, token, probes.PUBLIC, age, is_for_checks=True),
            "SPOE": SpopServer(partial(spoe.handle, limiter)),
            "metrics": HttpServer({settings.metrics_route: routes["metrics"]}, token),
        }

    def _admin_server(self) -> HttpServer:
        token = self.settings.admin_token.encode()
        catalog, secret = self.catalog, self.keys.secret
        index = OverrideIndex(self.store, self.engine)
        listed = MaskedAccounts(self.rules, secret, self.accounts, self.overrides)
        finder = Finder(
            catalog, self.masks, self.mask_writer, self.overrides, index, listed, secret
        )
        counters = Counters(
            self.rules, self.limiter, self.store, self.overrides, finder, self.fleet
        )
        overrides = Overrides(finder, self.store, self.overrides)
        accounts = Accounts(self.rules, secret, self.accounts, self.overrides, self.masks)
        usages = Usages(self.rules, self.keys.secret, self.limiter, self.accounts, self.overrides)
        requests = trial_charges(self.store.script)
        trial = Trial(requests, self.limiter.try_out, self.engine.stats.recent_failure)
        examiner = Examiner(self.store, self.fleet, trial, self.reporter.state)
        examine = partial(doctor.examine, examiner, accounts.stored_days)
        book = RuleBook(catalog, self.rules)
        site = admin.Admin(
            book, examine, examiner, counters, overrides, accounts, usages, bool(token)
        )
        return HttpServer(site.routes, token, admin.PUBLIC)

    def _summed(self) -> Counter[Key]:
        self.reporter.gather()
        return self.totals.summed()

    async def _start(self) -> None:
        """Listen, and become ready once every worker can decide."""
        shared = self._shared
        is_replacement = all(shared.ready)
        # Callers had better wait a moment in the socket's queue than get no verdict.
        give_up_at = time.monotonic() + START_SECONDS
        while not (
            self.overrides.are_known or self.engine.is_down or time.monotonic() > give_up_at
        ):
            await asyncio.sleep(0.005)
        for name, bound in self._sockets.items():
            await self.servers[name].start(bound, shared.tls.get(name))
        if shared.haproxy_log:
            await asyncio.get_running_loop().create_datagram_endpoint(
                partial(spoe.LogReader, self.limiter), sock=shared.haproxy_log
            )
        while not all(shared.ready):
            # In an outage the limits' policies answer. The wait is for a Redis that starts with us.
            is_outage = self.engine.is_down and time.monotonic() > give_up_at
            is_connected = self.overrides.are_known and self.engine.is_ready
            may_lack_rules = self.settings.ready_before_rules and time.monotonic() > give_up_at
            has_rules = may_lack_rules or not self.rules.current.is_awaited
            shared.ready[self._worker] = (is_connected or is_outage) and has_rules
            await asyncio.sleep(0.005)
        needs_domain = self.settings.ready_needs_domain
        self.health.set_serving(not needs_domain or bool(self.rules.current.domains))
        if self._worker == 0 and not is_replacement:
            places = {name: address_of(bound) for name, bound in self._sockets.items()}
            if dashboard := places.pop("admin", None):
                scheme = "https" if "admin" in shared.tls else "http"
                log.info("the dashboard is at %s://%s/", scheme, dashboard)
            log.info("ready: %s", ", ".join(f"{name} on {at}" for name, at in places.items()))
        while needs_domain:
            await asyncio.sleep(0.1)
            if self.health.serving != bool(self.rules.current.domains):
                self.health.set_serving(not self.health.serving)

    async def _stop(self) -> None:
        log.info("stopping")
        self.health.close()
        await asyncio.gather(*[each.stop(GRACE_SECONDS) for each in self.servers.values()])
        if self.standby:
            await self.standby.drain(self.engine, GRACE_SECONDS)
        await self.engine.drain(GRACE_SECONDS)
        await self.reporter.report(stopped=True)

    async def _serve_until(self, stopping: asyncio.Event) -> None:
        starting = asyncio.create_task(self._start())
        starting.add_done_callback(lambda _: starting.cancelled() or starting.result())
        try:
            await stopping.wait()
        finally:
            starting.cancel()
        await self._stop()

    async def run(self, stopping: asyncio.Event) -> None:
        jobs = [
            self.engine.run(),
            self.overrides.follow(),
            self.accounts.follow(),
            self.rules.watch(),
            self.inline.run(),
            self.masks.follow_key(),
            self.mask_writer.run(),
        ]
        jobs += [self.fleet.listen(), self.reporter.run(), self._serve_until(stopping)]
        jobs += [self.standby.run(self.engine)] if self.standby else []
        running = set(map(asyncio.create_task, jobs))
        try:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            await cancel_all(running)
            await self.store.close()


@contextmanager
def _kind_of_limiter(tracing: TracingSettings | None) -> Iterator[Callable[..., Limiter]]:
    """Give what makes the worker's limiter, and send its last spans afterwards."""
    if not tracing:
        yield Limiter
        return
    from ratekeeper_server.tracing.export import Exporter

    try:
        exporter = Exporter(tracing)
    except Exception as error:  # The SDK raises many kinds.
        raise CannotTrace(f"the OTEL_ variables cannot be used: {error}") from None
    with closing(exporter):
        yield partial(TracedLimiter, Sampler(tracing.ratio, tracing.follows_parent), exporter.add)


async def run_service(shared: Shared, worker: int) -> None:
    """Raises StoreUnfit or CannotTrace."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, shared.rules.reload_now)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    if supervisor := multiprocessing.parent_process():

        def orphaned() -> None:
            loop.remove_reader(supervisor.sentinel)
            stopping.set()

        loop.add_reader(supervisor.sentinel, orphaned)
    with _kind_of_limiter(shared.settings.tracing) as new_limiter:
        service = _Service(shared, worker, new_limiter)
        # A reload runs in a thread, which by default could hold up each step of a call for 5 ms.
        sys.setswitchinterval(0.0002)
        # Calls make no cycles, so the collector would mostly scan what lives for ever.
        gc.freeze()
        gc.set_threshold(50_000)
        await service.run(stopping)
