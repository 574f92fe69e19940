"""`ratekeeper validate` and `ratekeeper schema`."""

from pathlib import Path

import click

from ratekeeper_server.commands.arguments import rules_argument
from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.rules.problems import RulesError


@click.command()
@rules_argument(required=True)
def validate(rules: tuple[Path, ...]) -> None:
    """Check the RULES, which are files or folders. Exits with 1 if they are bad."""
    from ratekeeper_server.rules.loader import load

    try:
        loaded = load(rules)
    except RulesError as error:
        click.echo(error, err=True)
        raise SystemExit(1) from None
    for warning in loaded.warnings:
        print_warning(warning)
    click.echo(f"OK: {loaded}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of rule files, for editors."""
    from ratekeeper_server.rules.files.schema import json_schema

    click.echo(json_schema(), nl=False)
