"""`ratekeeper explain`."""

import os
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, Final

import click

from ratekeeper_server.commands.arguments import (
    find_domain,
    json_option,
    load_rules,
    option,
    parse_pairs,
)
from ratekeeper_server.commands.offline_accounts import accounts_options, load_accounts
from ratekeeper_server.commands.output import print_json, print_line, print_table
from ratekeeper_server.text import listing
lazy from ratekeeper_server.rules.wording.description import settings_text
lazy from ratekeeper_server.rules.wording.explanation import Explanation
lazy from ratekeeper_server.rules.wording.explanation import explain as explain_request

_NEAREST: Final = 15
_NO_MATCH: Final = 3
_VERDICTS: Final = {
    "limited": "The request meets these limits:",
    "no_limit": "The request meets no limit.",
    "exempt": "The request is exempt: it is let in, and meets no limit.",
    "denied": "The request is denied with 403, before any limit.",
    "too_large": "The request is refused as too large.",
}


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="RULES... DOMAIN [KEY=VALUE]...")
@option("--all", "show_all", is_flag=True, help=f"List all misses, not the nearest {_NEAREST}.")
@option("--require-match", is_flag=True, help=f"Exit with {_NO_MATCH} if no limit is met.")
@accounts_options
@json_option
def explain(
    words: tuple[str, ...],
    show_all: bool,
    require_match: bool,
    accounts: BinaryIO | None,
    secret: str,
    as_json: bool,
) -> None:
    """Show which limits a request would meet, and why not the others.

    RULES are files or folders. No server or Redis is needed. For a file with `descriptors`, the
    pairs are one descriptor's entries, in order; a lone + starts another descriptor.

    \b
      ratekeeper explain rules/ shop method=POST path=/login client_ip=192.0.2.1
      ratekeeper explain rules/ edge remote_address=192.0.2.1 + api_key=abc

    Exits with 0 if it could explain, 1 for bad rules or an unknown domain, and 2 for bad usage.
    """
    paths, name, rest = _split(words)
    groups = groupby(rest, key=lambda word: word == "+")
    descriptors = [parse_pairs(group) for is_plus, group in groups if not is_plus]
    rules = load_rules(paths)
    domain = find_domain(rules, name)
    found = explain_request(
        domain, descriptors or [[]], load_accounts(accounts, rules, name, secret)
    )
    if as_json:
        print_json({"domain": name, **asdict(found)})
    else:
        _print(found, len(found.not_matched) if show_all else _NEAREST)
    if require_match and not found.matched:
        raise SystemExit(_NO_MATCH)


def _split(words: tuple[str, ...]) -> tuple[list[Path], str, tuple[str, ...]]:
    """Return the files, the domain and the pairs. A word with = is no pair if it is a file."""
    pairs = (at for at, word in enumerate(words) if "=" in word and not os.path.exists(word))
    end = next(pairs, len(words))
    if end < 2:
        raise click.UsageError(
            "name the RULES, then the DOMAIN, then the request's key=value pairs"
        )
    return [Path(word) for word in words[: end - 1]], words[end - 1], words[end:]


def _print(found: Explanation, most: int) -> None:
    if read := [f"{name}={each}" for name, values in found.attributes.items() for each in values]:
        print_line(f"Read as: {' '.join(read)}")
    for verdict in found.access:
        print_line(f"Access list: {verdict}")
    for walk in found.walks:
        place = f"`{walk.reached}`" if walk.reached else "the top"
        print_line(f"Descriptor `{walk.descriptor}` ends at {place}: {walk.result}.")
        if walk.offered:
            print_line(f"  Offered there: {listing(walk.offered)}")
    print_line(_VERDICTS[found.verdict])
    if found.matched:
        print_line()
        rows = [(met.limit, settings_text(met.settings), met.bucket) for met in found.matched]
        print_table(["limit", "settings", "bucket"], rows)
    if found.not_matched:
        print_line()
        print_table(
            ["not met", "why"],
            [
                (None if line else missed.limit, reason)
                for missed in found.not_matched[:most]
                for line, reason in enumerate(missed.reasons)
            ],
        )
    if (hidden := len(found.not_matched) - most) > 0:
        print_line(f"and {hidden:,} more that are no nearer; --all lists them")
    if found.notes:
        print_line()
    for note in found.notes:
        print_line(f"Note: {note}.")
