"""The `ratekeeper` command. Each command imports what it needs, so that the others start fast."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import click

from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.settings import Address, Settings

F = TypeVar("F", bound=Callable[..., Any])


def option(name: str, **details: Any) -> Callable[[F], F]:
    """An option that is also an environment variable."""
    variable = "RATEKEEPER_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, envvar=variable, show_envvar=True, show_default=True, **details)


def _address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    if not (colon and host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8081 or 0.0.0.0:8081")
    return Address(host.strip("[]"), int(port))


def _redis_url(_context: object, _option: object, url: str | None) -> str:
    if not url:
        raise click.UsageError(
            "say which Redis holds the counts: --redis redis://HOST:6379. All instances must "
            "share it. For a single instance, --redis embedded runs a private one."
        )
    if url != "embedded":
        # These messages must not repeat any part of the URL, which may hold a password.
        try:
            parts = urlsplit(url)
            is_good = parts.scheme in ("redis", "rediss", "unix") and parts.port != 0
        except ValueError:
            is_good = False
        if not is_good or "@" in parts.path + parts.fragment:
            raise click.BadParameter(
                "use redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH or embedded, "
                "and percent-encode a password that has / ? or #"
            )
    return url


def _prefix(text: str) -> str:
    if "{" in text or "}" in text:
        raise ValueError("braces would change the keys' hash tag")
    return text


_rules = click.argument(
    "rules", nargs=-1, required=True, envvar="RATEKEEPER_RULES", type=click.Path(path_type=Path)
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="ratekeeper")
def ratekeeper() -> None:
    """One exact rate limit across all your gateways and application servers."""


@ratekeeper.command()
@_rules
@option(
    "--redis", metavar="URL", callback=_redis_url, help="redis://, rediss://, unix:// or embedded."
)
@option("--grpc", type=_address, metavar="HOST:PORT", default="127.0.0.1:8081", help="For gRPC.")
@option("--http", type=_address, metavar="HOST:PORT", default="127.0.0.1:8080", help="For HTTP.")
@option(
    "--redis-timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    metavar="SECONDS",
    default=1.0,
    help="How long Redis may be silent before it counts as down.",
)
@option(
    "--max-delay",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    default=5.0,
    help="The longest that a leaky bucket holds a check that has no deadline.",
)
@option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".ratekeeper",
    help="Where the embedded Redis keeps its data.",
)
@option("--prefix", type=_prefix, metavar="TEXT", default="", help="Starts every Redis key.")
@option("--secret", default="", help="Keys the hash in Redis keys. The same on all instances.")
@option("--envoy-headers", is_flag=True, help="Have Envoy add RateLimit-Limit, -Remaining, -Reset.")
@option("--envoy-metadata", is_flag=True, help="Return descriptors and `metadata` to Envoy.")
@option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def serve(log_level: str, **settings: Any) -> None:
    """Answer rate-limit checks by the RULES, which are files or folders."""
    from ratekeeper_server.serve import CannotListen, serve
    from ratekeeper_server.store.connection import StoreUnfit

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("ratekeeper_server").setLevel(log_level.upper())
    try:
        serve(Settings(**settings))
    except (RulesError, CannotListen, StoreUnfit, OSError) as error:
        raise click.ClickException(str(error)) from None


@ratekeeper.command()
@_rules
def validate(rules: tuple[Path, ...]) -> None:
    """Check the RULES, which are files or folders. Exits with 1 if they are bad."""
    from ratekeeper_server.rules.loader import load

    try:
        loaded = load(rules)
    except RulesError as error:
        click.echo(error, err=True)
        raise SystemExit(1) from None
    for warning in loaded.warnings:
        click.echo(f"warning: {warning}", err=True)
    click.echo(f"OK: {loaded}")


@ratekeeper.command()
def schema() -> None:
    """Print the JSON Schema of rule files, for editors."""
    from ratekeeper_server.rules.schema import json_schema

    click.echo(json_schema(), nl=False)
