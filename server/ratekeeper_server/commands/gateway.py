"""`ratekeeper gateway envoy` and `ratekeeper gateway istio`.

These options have no variables, because those of the same names are `serve`'s own token and keys.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from ratekeeper_server.commands.arguments import (
    find_domain,
    load_rules,
    parse_pairs,
    rules_argument,
)
from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.gateway_config.cluster import LOCAL_INSTANCE, Service
from ratekeeper_server.gateway_config.sources import Entry, parse_entry
from ratekeeper_server.gateway_config.yaml_text import comment, joined
from ratekeeper_server.settings import Address, parse_address, parse_token
from ratekeeper_server.text import listing, printable, quoted, text_of
lazy from ratekeeper_server.gateway_config import envoy as writer
lazy from ratekeeper_server.gateway_config.istio import Workload, envoy_filter
lazy from ratekeeper_server.gateway_config.needs import Needs, needs_of

_option = partial(click.option, show_default=True)
_text = partial(click.option, default="")
_address = partial(_option, type=parse_address, metavar="HOST:PORT")


def _shared_options[F: Callable[..., Any]](service: str) -> Callable[[F], F]:
    """Add the options of both commands. Only the service's usual address differs."""
    options = [
        rules_argument(required=True),
        _text("--domain", metavar="NAME", help="Needed if the rules have several."),
        _address(
            "--service",
            "addresses",
            multiple=True,
            default=[service],
            help="Ratekeeper's gRPC port. Repeat it for more instances.",
        ),
        _option(
            "--attribute",
            "entries",
            type=parse_entry,
            multiple=True,
            metavar="NAME=SOURCE",
            help="Send this too, from header:NAME, metadata:FILTER/KEY, value:TEXT, method, host "
            "or path.",
        ),
        _option("--fail-closed", is_flag=True, help="Refuse requests that get no verdict."),
        _text("--token", type=parse_token, metavar="TEXT", help="Send this token, and print it."),
        _text("--token-variable", metavar="NAME", help="Send the token in this Envoy variable."),
        _text("--tls-ca", metavar="FILE", help="Call by TLS, and trust these authorities."),
        _text("--tls-name", metavar="NAME", help="The certificate's, if not the service's host."),
        _text("--tls-cert", metavar="FILE", help="Envoy's client certificate."),
        _text("--tls-key", metavar="FILE", help="Its key."),
        _option("--name", default="ratekeeper", help="Of the cluster, and of an EnvoyFilter."),
    ]

    def decorate(command: F) -> F:
        for each in reversed(options):
            command = each(command)
        return command

    return decorate


@click.group()
def gateway() -> None:
    """Print the gateway configuration that some rules need."""


@gateway.command()
@_shared_options(str(LOCAL_INSTANCE))
@_address("--listen", default="127.0.0.1:10000", help="Where Envoy listens.")
@_address("--app", default="127.0.0.1:9000", help="The application behind it.")
@_option("--parts", is_flag=True, help="Print only what to paste into your own configuration.")
def envoy(
    rules: tuple[Path, ...],
    domain: str,
    entries: tuple[Entry, ...],
    listen: Address,
    app: Address,
    parts: bool,
    **calling: Any,
) -> None:
    """Print a file for `envoy -c`, with what the RULES need."""
    service = _service(calling)
    needs = _needs(rules, domain, entries, is_sidecar=False)
    text = writer.parts(needs, service) if parts else writer.bootstrap(needs, service, listen, app)
    _print(needs, text)


@gateway.command()
@_shared_options("ratekeeper.default.svc.cluster.local:8081")
@_text("--namespace", metavar="NAME", help="The proxies'. A gateway's default is istio-system.")
@_option(
    "--selector",
    multiple=True,
    metavar="LABEL=VALUE",
    help="A label of their pods. A gateway's default is istio=ingressgateway.",
)
@_option("--sidecar", is_flag=True, help="Limit what comes in to sidecars, and not to a gateway.")
@_option("--port", type=click.IntRange(1, 65535), help="Limit only this port of the pods.")
def istio(
    rules: tuple[Path, ...],
    domain: str,
    entries: tuple[Entry, ...],
    namespace: str,
    selector: tuple[str, ...],
    sidecar: bool,
    port: int | None,
    **calling: Any,
) -> None:
    """Print an EnvoyFilter for `kubectl apply`, with what the RULES need."""
    if sidecar and not (namespace and selector):
        raise click.UsageError("--sidecar needs the --namespace and a --selector of its pods")
    pairs = parse_pairs(selector or ["istio=ingressgateway"])
    labels = {text_of(key): text_of(value) for key, value in pairs}
    service = _service(calling)
    needs = _needs(rules, domain, entries, sidecar)
    workload = Workload(namespace or "istio-system", labels, sidecar, port)
    _print(needs, envoy_filter(needs, service, workload))


def _service(options: dict[str, Any]) -> Service:
    service = Service(**options)
    if not re.fullmatch(r"(?!app$)[a-z0-9]([a-z0-9.-]*[a-z0-9])?", service.name):
        raise click.UsageError("--name takes small letters, digits, `.` and `-`, and not `app`")
    if service.token and service.token_variable:
        raise click.UsageError("give --token or --token-variable, and not both")
    if not re.fullmatch(r"\w*", service.token_variable, re.ASCII):
        raise click.UsageError("--token-variable takes a name, such as RATEKEEPER_TOKEN")
    if bool(service.tls_cert) != bool(service.tls_key):
        raise click.UsageError("a client certificate needs both --tls-cert and --tls-key")
    if (service.tls_cert or service.tls_name) and not service.tls_ca:
        raise click.UsageError("TLS needs --tls-ca")
    return service


def _needs(
    paths: tuple[Path, ...], name: str, entries: tuple[Entry, ...], is_sidecar: bool
) -> Needs:
    rules = load_rules(paths)
    names = [each.decode() for each in rules.domains]
    if not name and len(names) != 1:
        choices = listing([quoted(each) for each in names])
        raise click.UsageError(printable(f"choose a --domain: the rules have {choices}"))
    name = name or names[0]
    try:
        return needs_of(name, find_domain(rules, name), dict(entries), is_sidecar)
    except ValueError as error:
        raise click.ClickException(str(error)) from None


def _print(needs: Needs, configuration: str) -> None:
    """Print the notes twice, since the file outlasts the terminal and few read a file's top."""
    for note in needs.notes:
        print_warning(note)
    origin = (
        f"`ratekeeper gateway` wrote this for the domain {quoted(needs.domain)}. It has only what "
        "the rules needed then, so run the command again when they change."
    )
    notes = [comment(f"NOTE: {note}") for note in needs.notes]
    click.echo(joined(comment(origin), *notes, configuration).encode())
