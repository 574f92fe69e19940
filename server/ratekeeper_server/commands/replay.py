"""`ratekeeper replay`."""

import os
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO, Final

import click

from ratekeeper_server.commands.arguments import (
    find_domain,
    json_option,
    load_rules,
    max_delay_option,
    option,
    parse_pairs,
    rules_argument,
)
from ratekeeper_server.commands.offline_accounts import accounts_options, load_accounts
from ratekeeper_server.commands.output import print_json, print_line, print_table, print_warning
from ratekeeper_server.commands.progress import Progress
from ratekeeper_server.text import listing, printable
lazy from ratekeeper_server.replay import ReplayError, page, run
lazy from ratekeeper_server.replay.report import Report
lazy from ratekeeper_server.replay.tables import (
    Table,
    callers_table,
    denied_table,
    limits_table,
    refusals_text,
)
lazy from ratekeeper_server.store.keys import Keys

_MOST_LIMITS: Final = 30
_TOO_MANY_REFUSED: Final = 3


@click.command()
@rules_argument(required=True)
@option(
    "--log",
    "logs",
    type=click.Path(allow_dash=True),
    metavar="FILE",
    multiple=True,
    required=True,
    help="An access log, plain or gzip; - for standard input. May be repeated.",
)
@option("--domain", metavar="NAME", help="Which domain, if the rules have several.")
@option(
    "--map",
    "renames",
    metavar="ATTRIBUTE=FIELD",
    multiple=True,
    help="Take an attribute, or `time`, from this field of the log. May be repeated.",
)
@option(
    "--descriptor",
    "descriptors",
    metavar="ENTRY,...",
    multiple=True,
    help="For rules with `descriptors`: one that Envoy sends. Each entry is KEY=@FIELD, KEY=VALUE,"
    " or KEY for the field of that name. May be repeated.",
)
@option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write a report with plots to this file.",
)
@option("--top", type=click.IntRange(0), default=10, help="How many callers to name in each list.")
@option("--show-values", is_flag=True, help="Show callers' values. They may be secrets.")
@max_delay_option("The longest that a leaky bucket holds a request, as for `serve`.")
@option(
    "--max-memory",
    type=click.IntRange(4),
    metavar="MIB",
    default=512,
    help="Stop if the throwaway Redis needs more.",
)
@option(
    "--fail-above",
    type=click.IntRange(0),
    metavar="COUNT",
    help=f"Exit with {_TOO_MANY_REFUSED} if more requests than this are refused.",
)
@accounts_options
@json_option
def replay(
    *,
    rules: tuple[Path, ...],
    logs: tuple[str, ...],
    domain: str | None,
    renames: tuple[str, ...],
    descriptors: tuple[str, ...],
    html: Path | None,
    top: int,
    show_values: bool,
    max_delay: float,
    max_memory: int,
    fail_above: int | None,
    accounts: BinaryIO | None,
    secret: str,
    as_json: bool,
) -> None:
    """Show whom the RULES would have refused in an access log.

    The log may be nginx's or Apache's (combined or common), Envoy's or Istio's default, HAProxy's
    httplog, AWS ALB's, CloudFront's or JSON lines, also as Docker, Kubernetes or syslog keep it. It
    runs at its own times, on the real scripts and a throwaway Redis, never on live counters.

    Callers' values are masked with --secret, or else with a random key for this run.

    \b
      ratekeeper replay rules.yaml --log access.log.1.gz --log access.log --html report.html
      ratekeeper replay rules.yaml --log - --map header:X-Api-Key=api_key --json <access.json

    Exits with 0 after a replay, 1 if the rules or the log cannot be used, and 2 for bad usage.
    """
    if html and not os.access(html.parent, os.W_OK):
        raise click.UsageError(printable(f"--html: cannot write in the folder {html.parent}"))
    inputs = [*rules, *map(Path, logs), *([Path(accounts.name)] if accounts else [])]
    if html and html.resolve() in map(Path.resolve, inputs):
        raise click.UsageError("--html would overwrite the log, the rules or the accounts")
    loaded = load_rules(rules)
    names = [name.decode() for name in loaded.domains]
    if domain is None and len(names) > 1:
        raise click.UsageError(printable(f"choose with --domain among {listing(names)}"))
    name = names[0] if domain is None else domain
    try:
        with closing(Progress()) as progress:
            options = run.Options(
                logs=logs,
                renames=parse_pairs(renames),
                descriptors=descriptors,
                max_delay_us=max_delay * 1e6,
                max_bytes=max_memory << 20,
                top=top,
                show_values=show_values,
                mask_key=Keys(secret=secret).secret or os.urandom(32),
                with_timelines=bool(html),
                progress=progress.show,
                accounts=load_accounts(accounts, loaded, name, secret),
            )
            report, timelines = run.replay(name, find_domain(loaded, name), options)
        for warning in report.warnings:
            print_warning(warning)
        if as_json:
            print_json(asdict(report))
        else:
            _print(report)
        if html:
            html.write_text(page.render(report, timelines), "utf-8")
    except BrokenPipeError:
        raise  # click ends quietly on this error.
    except (ReplayError, OSError) as error:
        raise click.ClickException(printable(str(error))) from None
    if fail_above is not None and report.refused > fail_above:
        raise SystemExit(_TOO_MANY_REFUSED)


def _print(report: Report) -> None:
    headline, *facts = report.summary()
    print_line(headline)
    for fact in facts:
        print_line(f"  {fact}")
    shown = report.limits[:_MOST_LIMITS]
    if shown:
        print_line()
        _print_table(limits_table(shown))
    if hidden := len(report.limits) - len(shown):
        print_line(f"and {hidden:,} more that refused no more; --json lists them")
    if report.denied:
        print_line()
        print_line(f"The access list denied {report.denied:,}")
        _print_table(denied_table(report))
    for limit in shown:
        if limit.refused:
            print_line()
            print_line(f"{limit.name} {refusals_text(limit)}")
            _print_table(callers_table(limit))


def _print_table(table: Table) -> None:
    if table.rows:
        print_table(table.header, table.rows)
    for note in table.notes:
        print_line(note)
