"""`ratekeeper validate` and `ratekeeper schema`."""

import os
from dataclasses import replace
from pathlib import Path

import click

from ratekeeper_server.commands.arguments import option, rules_argument
from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.rules.problems import RulesError
lazy from ratekeeper_server.app.envoy_env import translate
lazy from ratekeeper_server.commands.manifests import load_with_manifests
lazy from ratekeeper_server.rules.files.schema import json_schema
lazy from ratekeeper_server.rules.files.sources import Sources


@click.command()
@rules_argument(required=False)
@option("--envoy-env", is_flag=True, help="Read them as envoyproxy/ratelimit's variables say.")
def validate(rules: tuple[Path, ...], envoy_env: bool) -> None:
    """Check the RULES: files, folders or ConfigMap manifests. Exits with 1 if they are bad."""
    if not (rules or envoy_env):
        raise click.UsageError("name the RULES: one or more files or folders")
    try:
        settings, warnings = translate(os.environ) if envoy_env else ({"rules": Sources(rules)}, [])
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    for warning in warnings:
        print_warning(warning)
    if "xds" in settings and not rules:
        return click.echo("OK: the rules come by xDS, and are checked as they arrive")
    sources = settings["rules"]
    try:
        loaded = load_with_manifests(replace(sources, paths=rules, stem="") if rules else sources)
    except RulesError as error:
        click.echo(error, err=True)
        raise SystemExit(1) from None
    for problem in loaded.warnings:
        print_warning(problem)
    click.echo(f"OK: {loaded}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of rule files, for editors."""
    click.echo(json_schema(), nl=False)
