"""`ratekeeper check`, `inspect` and `reset`."""

from math import ceil
from typing import Any, Final

import click

from ratekeeper_server.commands.arguments import pairs_argument
from ratekeeper_server.commands.output import print_json, print_line, print_table, print_warnings
from ratekeeper_server.commands.remote import (
    EXIT_CODES,
    USUAL_EXITS,
    Remote,
    asks_server,
    attributes_of,
)

_ACCESS: Final = {
    "deny": "The access list denies this address, whatever its limits have left.",
    "exempt": "The access list exempts this address, so no rule counts or refuses it.",
}

_limit = click.option("--limit", metavar="NAME", help="Only this limit.")


@click.command(epilog=f"Exits with 0 if it is allowed, 1 if it is refused, {EXIT_CODES}.")
@click.argument("domain")
@pairs_argument
@click.option("--cost", type=click.IntRange(0), default=1, show_default=True, help="0 only looks.")
@asks_server
def check(remote: Remote, as_json: bool, domain: str, pairs: tuple[str, ...], cost: int) -> None:
    """Send one request, which counts like any other but takes no slot.

    \b
      ratekeeper check shop path=/login client_ip=192.0.2.1
    """
    answer = remote.call("check", domain=domain, attributes=attributes_of(pairs), cost=cost)
    if as_json:
        print_json(answer)
    else:
        verdict = "Allowed" if answer["allowed"] else "Refused"
        by = f" by {answer['limit']}" if answer["limit"] and not answer["allowed"] else ""
        wait = f"; retry in {_span(answer['retry_after'])}" if answer["retry_after"] else ""
        wait += f"; its turn is in {_span(answer['delay'])}" if answer["delay"] else ""
        reason = answer["reason"].replace("_", " ") + ", degraded" * answer.get("degraded", False)
        print_line(f"{verdict}{by} ({reason}){wait}.")
        if answer["limits"]:
            print_line()
            _print_states(answer["limits"])
    print_warnings(answer)
    raise SystemExit(0 if answer["allowed"] else 1)


@click.command(epilog=USUAL_EXITS)
@click.argument("domain")
@pairs_argument
@_limit
@asks_server
def inspect(
    remote: Remote, as_json: bool, domain: str, pairs: tuple[str, ...], limit: str | None
) -> None:
    """Show what a caller has left, its slots and its ban, without spending.

    Give the attributes that the limits are `per`; `ratekeeper limits` lists them. A masked value
    from the log, the dashboard or a listing will do.

    \b
      ratekeeper inspect shop client_ip=192.0.2.1
      ratekeeper inspect django user=42
    """
    answer = remote.call("inspect", domain=domain, attributes=attributes_of(pairs), limit=limit)
    if as_json:
        print_json(answer)
    else:
        if access := answer.get("access"):
            print_line(_ACCESS[access])
        if answer["limits"]:
            _print_states(answer["limits"])
    print_warnings(answer)


@click.command(epilog=USUAL_EXITS)
@click.argument("domain")
@pairs_argument
@_limit
@click.option("--everyone", is_flag=True, help="Clear every caller of the limit.")
@asks_server
def reset(
    remote: Remote,
    as_json: bool,
    domain: str,
    pairs: tuple[str, ...],
    limit: str | None,
    everyone: bool,
) -> None:
    """Clear a caller's counts, slots and bans, or a whole limit's.

    A bucket that everyone shares is cleared only if you name its limit.

    \b
      ratekeeper reset shop client_ip=192.0.2.1
      ratekeeper reset shop --limit login --everyone
    """
    answer = remote.call(
        "reset", domain=domain, attributes=attributes_of(pairs), limit=limit, everyone=everyone
    )
    print_warnings(answer)
    if as_json:
        return print_json(answer)
    for each in answer["limits"]:
        print_line(f"Cleared {each['caller']} in {each['limit']}.")


def _span(seconds: float) -> str:
    minutes, rest = divmod(ceil(seconds), 60)
    parts = (minutes // 1440, "d"), (minutes // 60 % 24, "h"), (minutes % 60, "m"), (rest, "s")
    return " ".join([f"{count}{unit}" for count, unit in parts if count][:2])


def _notes(state: dict[str, Any]) -> str:
    notes = []
    if access := state.get("access"):
        notes.append(f"{'denied' if access == 'deny' else access} by the access list")
    elif state["banned_for"]:
        notes.append(f"{state.get('banned_as', 'banned')} for {_span(state['banned_for'])}")
    elif state["retry_after"]:
        notes.append(f"retry in {_span(state['retry_after'])}")
    if state["slots_held"]:
        notes.append(f"{state['slots_held']} slots held")
    if state["override"]:
        notes.append("overridden")
    if state["shadow"]:
        notes.append("in shadow")
    if state.get("degraded"):
        notes.append("degraded")
    return ", ".join(notes)


def _print_states(states: list[dict[str, Any]]) -> None:
    rows = []
    for each in states:
        left = "" if each["size"] is None else f"{each['remaining']:,} of {each['size']:,}"
        full_in = _span(each["reset_after"])
        rows.append((each["limit"], each["caller"], each["terms"], left, full_in, _notes(each)))
    print_table(["limit", "caller", "terms", "left", "full in", "state"], rows)
