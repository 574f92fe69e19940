"""`ratekeeper doctor`."""

lazy import asyncio
lazy import logging

import click

from ratekeeper_server.commands.arguments import option
from ratekeeper_server.commands.output import print_json, print_line, print_table
from ratekeeper_server.commands.remote import EXIT_CODES, Mistake, Remote, asks_server
from ratekeeper_server.settings import parse_prefix
lazy from ratekeeper_server.control.doctor import examine_alone
lazy from ratekeeper_server.store.connection import Store, StoreUnfit
lazy from ratekeeper_server.store.keys import Keys
lazy from ratekeeper_server.store.script import Script


@click.command(epilog=f"Exits with 0, 1 if it finds a problem, {EXIT_CODES}.")
@option("--redis", metavar="URL", help="Go to Redis from here, with no server.")
@option(
    "--prefix", type=parse_prefix, metavar="TEXT", default="", help="With --redis: as for serve."
)
@option("--redis-memory", type=click.IntRange(0), metavar="MB", help="With --redis: as for serve.")
@asks_server
def doctor(
    remote: Remote, as_json: bool, redis: str | None, prefix: str, redis_memory: int | None
) -> None:
    """Try a decision on every shard, and examine Redis and the instances."""
    if redis and redis != "embedded":
        findings = asyncio.run(_examine_from_here(redis, prefix, redis_memory))
    else:
        findings = remote.call("doctor")["findings"]
    if as_json:
        print_json({"findings": findings})
    else:
        print_table(
            ["check", "", "finding"], [(f["check"], f["level"], f["finding"]) for f in findings]
        )
        # One cause can show in several checks, and its fix is given once.
        fixes = {f["fix"]: f["check"] for f in findings if f["fix"]}
        if fixes:
            print_line()
        for fix, check in fixes.items():
            print_line(f"To fix the {check}: {fix}.")
    raise SystemExit(int(any(each["level"] == "problem" for each in findings)))


async def _examine_from_here(url: str, prefix: str, megabytes: int | None) -> list[dict[str, str]]:
    logging.disable()  # The engine's log would repeat the findings, as if this were an instance.
    cap = None if megabytes is None else megabytes << 20
    try:
        store = Store(url, Script(Keys(prefix)), 3, cap)
    except StoreUnfit as error:
        raise Mistake(str(error)) from None
    return await examine_alone(store)
