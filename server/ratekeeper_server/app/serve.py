"""Gets what the workers share, and starts them."""

import logging
import resource
import secrets
import signal
import sys
from contextlib import ExitStack, suppress
from multiprocessing.sharedctypes import RawArray

import uvloop

from ratekeeper_server.app import ports
from ratekeeper_server.app.service import CannotTrace, Shared, run_service
from ratekeeper_server.app.workers import supervise
from ratekeeper_server.monitoring.totals import new_slots
from ratekeeper_server.rpc.security import Certificates
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.settings import Settings, is_loopback
from ratekeeper_server.store.connection import StoreUnfit
from ratekeeper_server.store.embedded import embedded_redis, standby_redis
from ratekeeper_server.xds.process import rules_by_xds

log = logging.getLogger(__name__)

_PROTOCOLS = {"gRPC": "h2", "HTTP": "http/1.1"}


def serve(settings: Settings) -> None:
    """Raises RulesError, BadCertificate, CannotListen, CannotTrace, StoreUnfit or WorkerFailed."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It is ignored until there are rules to reload.
    _allow_more_files()
    with ExitStack() as stack:
        shared = _prepare(stack, settings)
        if settings.workers == 1:
            return uvloop.run(run_service(shared, 0))

        def work(index: int) -> None:
            shared.close_sockets(but_of=index)
            try:
                uvloop.run(run_service(shared, index))
            except (StoreUnfit, CannotTrace) as error:
                log.error("%s", error)
                sys.exit(1)

        supervise(
            settings.workers, work, shared.rules, lambda: all(shared.ready), shared.close_sockets
        )


def _prepare(stack: ExitStack, settings: Settings) -> Shared:
    sources = settings.rules
    if settings.xds:  # This comes first, so that the client's process inherits no socket.
        sources = stack.enter_context(rules_by_xds(settings.xds, sources))
    rules = LiveRules(sources)
    tls = {}
    if settings.tls_cert and settings.tls_key:
        files = Certificates(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        tls = {name: files.contexts[_PROTOCOLS[name]] for name in settings.tls_ports}
        if "HTTP" in tls and not is_loopback(settings.admin.host):
            # Without client certificates, which browsers seldom have.
            tls["admin"] = Certificates(files.cert, files.key, None).contexts["http/1.1"]
    addresses = {
        "gRPC": settings.grpc,
        "HTTP": settings.http,
        "SPOE": settings.spoe,
        "metrics": settings.metrics,
    }
    sockets = {
        name: ports.listen(stack, name, address, settings.workers)
        for name, address in addresses.items()
        if address
    }
    try:
        sockets["admin"] = ports.listen(stack, "admin", settings.admin, settings.workers)
    except ports.CannotListen as error:
        if settings.needs_admin:
            raise
        log.warning("this instance has no admin port: %s", error)
    haproxy_log = ports.listen_by_udp(stack, sockets["SPOE"][0]) if settings.spoe else None
    url = settings.redis
    if url == "embedded":
        url = stack.enter_context(embedded_redis(settings.data_dir))
        log.info("the embedded Redis keeps its data in %s", settings.data_dir.resolve())
    ready, totals = RawArray("b", settings.workers), new_slots(settings.workers)
    standby_url, instance = _start_standby(stack, settings, rules), secrets.token_hex(8)
    return Shared(
        settings, rules, url, standby_url, instance, sockets, haproxy_log, tls, ready, totals
    )


def _start_standby(stack: ExitStack, settings: Settings, rules: LiveRules) -> str | None:
    """Return the standby's URL. Only rules with `on_failure: local` cannot do without one."""
    try:
        return stack.enter_context(standby_redis(settings.standby_memory))
    except (StoreUnfit, OSError) as error:
        if rules.current.needs_standby:
            raise StoreUnfit(f"`on_failure: local` needs a standby Redis: {error}") from None
        log.warning(
            "there is no standby Redis, so `on_failure: local` would act as `error`, and a limit "
            "whose new keys fill Redis gives no verdict on new callers: %s",
            error,
        )
        return None


def _allow_more_files() -> None:
    """Raise the limit on open files, since the usual 1,024 is far below ours on connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
