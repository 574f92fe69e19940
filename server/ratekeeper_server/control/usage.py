"""Reports what each account has used of its limits."""

import asyncio
import time
from typing import Annotated, Any, Final

from pydantic import Field

from ratekeeper_server.control.account_reader import AccountReader, AccountReaders
from ratekeeper_server.control.awaited import Awaited
from ratekeeper_server.control.callers import Caller, NotFound
from ratekeeper_server.control.key_buckets import KeyBuckets
from ratekeeper_server.control.masked_accounts import account_id
from ratekeeper_server.control.records import Page
from ratekeeper_server.limiter import Limiter
from ratekeeper_server.limiter.account_record import Account, AccountId, read_account
from ratekeeper_server.limiter.account_table import AccountTable
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.limiter.usage import Usage, usage_of
from ratekeeper_server.model import MAX_CHARGES, Limit
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.records import PAGE
from ratekeeper_server.text import quoted, text_of

UNKNOWN: Final = (
    "the limit has changed, or was reset for everyone, since this account was set;"
    " set or import the account again, or ask with its key"
)
_ACCOUNTS_IN_A_TURN: Final = 32  # Redis is asked about so few at once that decisions hardly wait.


class UsagePage(Caller, Page):
    """A page of a domain's accounts or, with a caller's attribute, only its own."""

    ids: Annotated[tuple[AccountId, ...], Field(max_length=PAGE)] = ()  # These replace the page.


class Usages:
    """The usage report that the admin port offers."""

    def __init__(
        self,
        rules: LiveRules,
        secret: bytes,
        limiter: Limiter,
        accounts: AccountTable,
        overrides: OverrideTable,
    ) -> None:
        self._rules, self._secret, self._limiter = rules, secret, limiter
        self._accounts, self._overrides = accounts, overrides

    async def page(self, asked: UsagePage) -> dict[str, Any]:
        await self._overrides.refresh()
        rules = self._rules.current
        reader = AccountReaders(rules, self._secret).of(asked.domain)
        if asked.limit is not None and not asked.named_limits(rules)[0].per:
            raise ValueError(f"everyone shares {quoted(asked.limit)}; `inspect` shows its count")
        buckets = KeyBuckets(reader, self._overrides)
        if asked.attributes:
            cursor, accounts = 0, [await self._own(asked, reader, buckets)]
        else:
            cursor, records = await self._records(asked)
            read = map(read_account, records)
            accounts = [each for each in read if each and each.scope == reader.scope]
        shown: list[dict[str, Any]] = []
        for at in range(0, len(accounts), _ACCOUNTS_IN_A_TURN):
            some = accounts[at : at + _ACCOUNTS_IN_A_TURN]
            shown += await asyncio.gather(*[self._of(each, buckets, asked.limit) for each in some])
        return {"cursor": cursor, "accounts": shown}

    async def _records(self, asked: UsagePage) -> tuple[int, list[bytes]]:
        if asked.ids:
            found = await self._accounts.stored.read([each.encode() for each in asked.ids])
            return 0, list(filter(None, found))
        cursor, records = await self._accounts.stored.page(asked.cursor)
        return cursor, list(records.values())

    async def _own(self, asked: Caller, reader: AccountReader, buckets: KeyBuckets) -> Account:
        """Return a caller's account. If its value is at hand, none of its buckets is unknown."""
        record_id = await account_id(self._accounts, reader, asked.attributes)
        [record] = await self._accounts.stored.read([record_id.encode()])
        if not (account := read_account(record or b"")):
            raise NotFound(f"this caller has no account in {quoted(reader.name)}")
        if not asked.is_masked:
            value = reader.only_value(asked.attributes)
            account.subjects = buckets.to_store(reader.entry(value, account.attributes))
        return account

    async def _of(self, account: Account, buckets: KeyBuckets, name: str | None) -> dict[str, Any]:
        own = buckets.of(account.pairs, account.subjects, name)
        known = [(limit, subject) for limit, subject in own if subject is not None]
        usages: dict[str, Usage] = {}
        for at in range(0, len(known), MAX_CHARGES):
            awaited = Awaited()
            self._limiter.inspect(known[at : at + MAX_CHARGES], awaited)
            usages |= {each.name: each for each in usage_of(await awaited.verdict)}
        return {
            "id": account.id,
            "caller": account.caller,
            "attributes": account.attributes,
            "limits": [_shown(limit, usages.get(limit.name)) for limit, _ in own],
        }


def _shown(limit: Limit, usage: Usage | None) -> dict[str, Any]:
    per = list(map(text_of, limit.per or ()))
    if usage is None:
        blank = dict.fromkeys([*Usage._fields, "resets_at"])
        return blank | {"name": limit.name, "per": per, "unknown": UNKNOWN}
    shown = usage._asdict() | {"override": usage.override or None, "per": per, "unknown": None}
    shown["resets_at"] = round(time.time() + usage.reset_after) if usage.reset_after else None
    # An exemption or a block does not look at the count, and a 0 could be taken for one.
    if usage.override in ("exempt", "block"):
        shown |= dict.fromkeys(["used", "limit", "reset_after", "resets_at"])
        shown["remaining"] = None if usage.override == "exempt" else 0
    return shown
