"""`ratekeeper serve`."""

import logging
import os
from pathlib import Path
from typing import Any

import click

from ratekeeper_server.commands.arguments import ADMIN, max_delay_option, option, rules_argument
from ratekeeper_server.commands.misspelt_variables import misspelt_variables
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.settings import (
    Settings,
    is_loopback,
    parse_address,
    parse_prefix,
    parse_token,
)
lazy from ratekeeper_server.app import logs
lazy from ratekeeper_server.app.envoy_env import translate
lazy from ratekeeper_server.app.ports import CannotListen
lazy from ratekeeper_server.app.serve import serve as run_service
lazy from ratekeeper_server.app.service import CannotTrace
lazy from ratekeeper_server.app.tracing_env import tracing_settings
lazy from ratekeeper_server.app.workers import WorkerFailed
lazy from ratekeeper_server.rpc.security import BadCertificate
lazy from ratekeeper_server.rules.files.sources import Sources
lazy from ratekeeper_server.store.connection import StoreUnfit

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@rules_argument(required=False)
@option(
    "--redis", metavar="URL", help="redis://, rediss://, redis+sentinel://, unix:// or embedded."
)
@option(
    "--grpc", type=parse_address, metavar="HOST:PORT", default="127.0.0.1:8081", help="For gRPC."
)
@option(
    "--http", type=parse_address, metavar="HOST:PORT", default="127.0.0.1:8080", help="For HTTP."
)
@option(
    "--spoe", type=parse_address, metavar="HOST:PORT", help="For HAProxy: SPOE, and its log by UDP."
)
@option(
    "--admin",
    type=parse_address,
    metavar="HOST:PORT",
    default=ADMIN,
    help="For the dashboard and commands.",
)
@option(
    "--admin-token", type=parse_token, metavar="TEXT", default="", help="Needed beyond loopback."
)
@option("--name", default="", help="This instance's, on the dashboard. The default is HOST:PORT.")
@option("--workers", type=click.IntRange(1, 256), default=1, help="Processes; one for each core.")
@option(
    "--max-connection-age",
    type=click.FloatRange(0, 1e9),
    metavar="SECONDS",
    default=300.0,
    help="When callers are asked to reconnect, so that new instances get load. 0 is never.",
)
@option("--tls-cert", type=_FILE, help="Serve TLS with this PEM chain. Renewals are picked up.")
@option("--tls-key", type=_FILE, help="Its key.")
@option("--tls-client-ca", type=_FILE, help="Require client certificates from these authorities.")
@option("--token", type=parse_token, metavar="TEXT", default="", help="Require this bearer token.")
@option("--envoy-env", is_flag=True, help="Take settings from envoyproxy/ratelimit's variables.")
@option(
    "--redis-timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    metavar="SECONDS",
    default=1.0,
    help="How long Redis may be silent before it counts as down.",
)
@option(
    "--redis-memory",
    type=click.IntRange(0),
    metavar="MB",
    help="Each server's cap, if its INFO does not say. With 0, no limit is closed to new keys.",
)
@option(
    "--standby-memory",
    type=click.IntRange(8),
    metavar="MB",
    default=64,
    help="The cap of this instance's own Redis, for outages and floods of new keys.",
)
@max_delay_option("The longest that a leaky bucket holds a check that has no deadline.")
@option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".ratekeeper",
    help="Where the embedded Redis keeps its data.",
)
@option("--prefix", type=parse_prefix, metavar="TEXT", default="", help="Starts every Redis key.")
@option("--secret", default="", help="Keys the hash in Redis keys. The same on all instances.")
@option("--envoy-headers", is_flag=True, help="Have Envoy add RateLimit-Limit, -Remaining, -Reset.")
@option("--envoy-metadata", is_flag=True, help="Return descriptors and `metadata` to Envoy.")
@option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
@option("--log-format", type=click.Choice(["text", "json"]), default="text")
@option(
    "--log-refusals",
    type=click.Choice(["debug", "info", "warning", "off"], case_sensitive=False),
    default="info",
    help="The level at which a sample of refusals is logged.",
)
@click.pass_context
def serve(context: click.Context, /, envoy_env: bool, **settings: Any) -> None:
    """Answer rate-limit checks by the RULES, which are files or folders."""
    settings["rules"] = Sources(settings["rules"])
    try:
        theirs, warnings = translate(os.environ) if envoy_env else ({}, [])
        settings["tracing"] = tracing_settings(os.environ, envoy_env)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    typed = click.core.ParameterSource.COMMANDLINE
    settings |= {k: v for k, v in theirs.items() if context.get_parameter_source(k) is not typed}
    # These come before the checks below, since a slip may be why one of those fails.
    logs.set_up(settings["log_level"], settings["log_format"])
    for warning in *misspelt_variables(os.environ, context), *warnings:
        logging.getLogger(__name__).warning("%s", warning)
    if not settings["rules"].paths:
        raise click.UsageError("name the RULES: one or more files or folders")
    if not settings["redis"]:
        raise click.UsageError(
            "say which Redis holds the counts: --redis redis://HOST:6379. All instances must "
            "share it. For a single instance, --redis embedded runs a private one."
        )
    wants_tls = settings["tls_cert"] or settings["tls_key"] or settings["tls_client_ca"]
    if wants_tls and not (settings["tls_cert"] and settings["tls_key"]):
        raise click.UsageError("TLS needs both --tls-cert and --tls-key")
    if not (is_loopback(settings["admin"].host) or settings["admin_token"]):
        raise click.UsageError("an admin port beyond loopback needs --admin-token")
    default = click.core.ParameterSource.DEFAULT
    settings["needs_admin"] = context.get_parameter_source("admin") is not default
    try:
        run_service(Settings(**settings))
    except (
        RulesError,
        BadCertificate,
        CannotListen,
        CannotTrace,
        StoreUnfit,
        WorkerFailed,
        OSError,
    ) as error:
        raise click.ClickException(str(error)) from None
