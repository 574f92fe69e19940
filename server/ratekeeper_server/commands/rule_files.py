"""`ratekeeper validate` and `ratekeeper schema`."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ratekeeper_server.commands.arguments import option, rules_argument
from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.settings import scratch_folder

if TYPE_CHECKING:
    from ratekeeper_server.rules.loader import Rules, Sources


@click.command()
@rules_argument(required=False)
@option("--envoy-env", is_flag=True, help="Read them as envoyproxy/ratelimit's variables say.")
def validate(rules: tuple[Path, ...], envoy_env: bool) -> None:
    """Check the RULES: files, folders or ConfigMap manifests. Exits with 1 if they are bad."""
    from ratekeeper_server.app.envoy_env import rule_sources
    from ratekeeper_server.rules.loader import Sources

    if not (rules or envoy_env):
        raise click.UsageError("name the RULES: one or more files or folders")
    try:
        sources = rule_sources(os.environ) if envoy_env else Sources(rules)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    try:
        loaded = _load(replace(sources, paths=rules, stem="") if rules else sources)
    except RulesError as error:
        click.echo(error, err=True)
        raise SystemExit(1) from None
    for warning in loaded.warnings:
        print_warning(warning)
    click.echo(f"OK: {loaded}")


def _load(sources: "Sources") -> "Rules":
    """Load rules, and any in manifests as if they were mounted. Raises RulesError."""
    from ratekeeper_server.commands.manifests import objects_in, unpack
    from ratekeeper_server.rules.loader import Loader

    with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
        paths: list[Path] = []
        for number, path in enumerate(sources.paths):
            objects = objects_in(path)
            paths += unpack(path, objects, Path(scratch, str(number))) if objects else [path]
        unpacked = re.compile(rf"{re.escape(scratch)}/(\d+)/[^/]+/[\w.-]+")

        def in_manifest(problem: Problem) -> Problem:
            file, message = (
                unpacked.sub(lambda found: str(sources.paths[int(found[1])]), text)
                for text in (problem.file, problem.message)
            )
            return Problem(file, problem.line, message)

        try:
            loaded = Loader(replace(sources, paths=paths)).load()
        except RulesError as error:
            raise RulesError(*map(in_manifest, error.problems)) from None
        return replace(loaded, warnings=list(map(in_manifest, loaded.warnings)))


@click.command()
def schema() -> None:
    """Print the JSON Schema of rule files, for editors."""
    from ratekeeper_server.rules.files.schema import json_schema

    click.echo(json_schema(), nl=False)
