"""`--accounts FILE`, for the commands that need no server."""

from collections.abc import Callable
from typing import Any, BinaryIO

import click

from ratekeeper_server.commands.arguments import option
from ratekeeper_server.commands.output import print_warning
from ratekeeper_server.commands.remote import Mistake
from ratekeeper_server.text import printable
lazy from ratekeeper_server.commands.account_files import read_accounts, refuse_repeats
lazy from ratekeeper_server.control.account_reader import AccountReaders, key_names
lazy from ratekeeper_server.control.records import cause_of
lazy from ratekeeper_server.limiter.account_record import Account, AccountIds
lazy from ratekeeper_server.limiter.account_table import AccountIndex
lazy from ratekeeper_server.rules.loader import Rules
lazy from ratekeeper_server.rules.matching.matcher import NO_ACCOUNTS, Accounts
lazy from ratekeeper_server.store.keys import Keys


def accounts_options[F: Callable[..., Any]](command: F) -> F:
    options: list[Callable[[F], F]] = [
        option("--secret", default="", help="The server's, if --accounts is an export."),
        option(
            "--accounts",
            type=click.File("rb"),
            metavar="FILE",
            help="The callers' accounts, in any form that `account import` reads.",
        ),
    ]
    for each in options:
        command = each(command)
    return command


def load_accounts(file: BinaryIO | None, rules: Rules, domain: str, secret: str) -> Accounts:
    """Return a domain's accounts from a file, which is checked as an import would check it."""
    try:
        return _load(file, rules, domain, secret) if file else NO_ACCOUNTS
    except (Mistake, ValueError) as error:
        raise click.ClickException(printable(f"--accounts: {error}")) from None


def _load(file: BinaryIO, rules: Rules, domain: str, secret: str) -> Accounts:
    key = Keys(secret=secret).secret
    readers, index, ids = AccountReaders(rules, key), AccountIndex(AccountIds(key)), []
    readers.of(domain)  # It words the error for a domain without accounts.
    every = read_accounts(file, key_names(rules), domain)
    lines = [(number, record) for number, record in every if record["domain"] == domain]
    for number, record in lines:
        try:
            found = readers.read(record)
        except ValueError as error:
            raise Mistake(f"line {number}: {cause_of(error)}") from None
        if isinstance(found, Account) and (state := readers.state(found)) != "active":
            raise Mistake(f"line {number}: {state}; give the server's --secret")
        account = found if isinstance(found, Account) else found[1]
        index.add(account.id, account.pairs)
        ids.append(account.id)
    refuse_repeats(lines, ids)
    if others := len(every) - len(lines):
        print_warning(f"passed over {others:,} accounts whose `domain` is not {domain}")
    return index
