"""Options and arguments that several commands take."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.text import printable, quoted
lazy from ratekeeper_server.commands.manifests import load_with_manifests
lazy from ratekeeper_server.rules.files.sources import Sources
lazy from ratekeeper_server.rules.loader import Domain, Rules

ADMIN = "127.0.0.1:6070"


def option[F: Callable[..., Any]](name: str, *parameter: str, **details: Any) -> Callable[[F], F]:
    """Declare an option that is also an environment variable."""
    variable = "RATEKEEPER_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(
        name, *parameter, envvar=variable, show_envvar=True, show_default=True, **details
    )


def rules_argument[F: Callable[..., Any]](required: bool) -> Callable[[F], F]:
    paths = click.Path(path_type=Path)
    return click.argument(
        "rules", nargs=-1, required=required, envvar="RATEKEEPER_RULES", type=paths
    )


def max_delay_option[F: Callable[..., Any]](help: str) -> Callable[[F], F]:
    """Declare --max-delay, with one default so that a replay gives the service's verdicts."""
    seconds = click.FloatRange(0, 3600)
    return option("--max-delay", type=seconds, metavar="SECONDS", default=5.0, help=help)


pairs_argument = click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
json_option = option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")


def parse_pairs(words: Iterable[str]) -> list[tuple[bytes, bytes]]:
    """Read `key=value` words in order, with repeats. A value may be empty, or hold any bytes."""
    pairs = []
    for word in words:
        key, equals, value = os.fsencode(word).partition(b"=")
        if not key or not equals:
            raise click.UsageError(printable(f"{quoted(word)} is not key=value, such as user=42"))
        pairs.append((key, value))
    return pairs


def load_rules(paths: Sequence[Path]) -> Rules:
    try:
        rules = load_with_manifests(Sources(paths))
    except RulesError as error:
        raise click.ClickException(str(error)) from None
    for warning in rules.warnings:
        print_warning(warning)
    return rules


def find_domain(rules: Rules, name: str) -> Domain:
    if domain := rules.domains.get(os.fsencode(name)):
        return domain
    raise click.ClickException(printable(rules.why_no_domain(name)))
