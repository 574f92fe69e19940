"""`ratekeeper doctor`."""

import click

from ratekeeper_server.commands.arguments import option
from ratekeeper_server.commands.output import print_json, print_line, print_table
from ratekeeper_server.commands.remote import EXIT_CODES, Mistake, Remote, asks_server
from ratekeeper_server.settings import parse_prefix


@click.command(epilog=f"Exits with 0, 1 if it finds a problem, {EXIT_CODES}.")
@option("--redis", metavar="URL", help="Go to Redis from here, with no server.")
@option(
    "--prefix", type=parse_prefix, metavar="TEXT", default="", help="With --redis: as for serve."
)
@asks_server
def doctor(remote: Remote, as_json: bool, redis: str | None, prefix: str) -> None:
    """Examine Redis, and see whether all instances run the same rules."""
    if redis and redis != "embedded":
        import asyncio

        findings = asyncio.run(_examine_from_here(redis, prefix))
    else:
        findings = remote.call("doctor")["findings"]
    if as_json:
        print_json({"findings": findings})
    else:
        print_table(
            ["check", "", "finding"], [(f["check"], f["level"], f["finding"]) for f in findings]
        )
        if fixes := dict.fromkeys((f["check"], f["fix"]) for f in findings if f["fix"]):
            print_line()
        for check, fix in fixes:
            print_line(f"To fix the {check}: {fix}.")
    raise SystemExit(int(any(each["level"] == "problem" for each in findings)))


async def _examine_from_here(url: str, prefix: str) -> list[dict[str, str]]:
    import asyncio

    from ratekeeper_server.control.doctor import examine
    from ratekeeper_server.control.fleet import Fleet
    from ratekeeper_server.store.connection import Store, StoreUnfit
    from ratekeeper_server.store.keys import Keys
    from ratekeeper_server.store.script import Script

    try:
        store = Store(url, Script(Keys(prefix)), timeout=3)
    except StoreUnfit as error:
        raise Mistake(str(error)) from None
    fleet = Fleet(store)
    listening = asyncio.create_task(fleet.listen())
    try:
        return await examine(store, fleet)
    finally:
        listening.cancel()
        await store.close()
