"""Finds the RATEKEEPER_ variables that look like slips, which would silently have no effect."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Final

import click

from ratekeeper_server.text import printable

_PREFIX: Final = "RATEKEEPER_"
# Kubernetes sets these in every pod for a Service such as `ratekeeper` or `ratekeeper-redis`.
_OF_A_SERVICE: Final = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT_.*|PORT|PORT_\d+_.*)")


def misspelt_variables(names: Iterable[str], context: click.Context) -> Iterator[str]:
    """Warn of each variable that no command reads, if it is near one that this command reads."""
    known = set(_read_by(context.find_root().command))
    own = [each.removeprefix(_PREFIX) for each in _read_by(context.command)]
    for name in sorted(names):
        if name in known or not name.upper().startswith(_PREFIX) or _OF_A_SERVICE.fullmatch(name):
            continue
        # The prefix is left out, since it would make any two names look alike.
        if near := get_close_matches(name.upper().removeprefix(_PREFIX), own, n=1, cutoff=0.7):
            yield f"{printable(name)} has no effect; did you mean {_PREFIX}{near[0]}?"


def _read_by(command: click.Command) -> Iterator[str]:
    yield from (each.envvar for each in command.params if isinstance(each.envvar, str))
    if isinstance(command, click.Group):
        for each in command.commands.values():
            yield from _read_by(each)
