"""Sets, lists, imports and removes accounts."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from ratekeeper_server.control import audit
from ratekeeper_server.control.account_reader import (
    AccountReader,
    AccountReaders,
    Entry,
    GivenAccount,
    key_names,
)
from ratekeeper_server.control.account_search import AccountSearch
from ratekeeper_server.control.billing_days import BillingDays
from ratekeeper_server.control.key_buckets import KeyBuckets
from ratekeeper_server.control.masked_accounts import account_id
from ratekeeper_server.control.masks import Masks
from ratekeeper_server.control.records import UNREADABLE, BadRecord, Import, Page
from ratekeeper_server.limiter.account_record import Account, AccountId, read_account
from ratekeeper_server.limiter.account_table import AccountTable
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import ABSENT, PAGE
from ratekeeper_server.text import listing

_ATTEMPTS: Final = 20
_RECORDS_IN_A_TURN: Final = 50  # After this many, waiting decisions come first.
_PAGES_IN_A_SEARCH: Final = 20  # One call reads this many at most, so that its answer comes soon.


class AccountChange(GivenAccount):
    """New values for some of an account's attributes. An empty value removes one."""

    replace: bool = False  # If so, the attributes that are not given are removed too.


class AccountImport(Import):
    """Whole accounts to write, and what to say of their billing days."""

    # A caller that splits a file asks for the `list`, so that it can compare across its calls.
    billing_days: Literal["warn", "list", "ignore"] = "warn"


class AccountPage(Page):
    """Asks for the next page of accounts."""

    domain: str | None = None
    search: Annotated[str, Field(max_length=2000)] = ""


class AccountRemoval(BaseModel):
    """Names the accounts to remove."""

    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[AccountId], Field(max_length=PAGE)] = []
    caller: GivenAccount | None = None


class Accounts:
    """The operations on accounts that the admin port offers."""

    def __init__(
        self,
        rules: LiveRules,
        secret: bytes,
        table: AccountTable,
        overrides: OverrideTable,
        masks: Masks,
    ) -> None:
        self._rules, self._secret, self._masks = rules, secret, masks
        self._table, self._overrides = table, overrides

    def _readers(self) -> AccountReaders:
        return AccountReaders(self._rules.current, self._secret, self._masks.key)

    async def set(self, asked: AccountChange, by: str) -> dict[str, Any]:
        await self._masks.agree()
        readers = self._readers()
        reader = readers.of(asked.domain)
        value, given = reader.split_as_given(asked.attributes)
        caller = [(reader.rules.by.decode(), value)]
        record_id = (await account_id(self._table, reader, caller)).encode()
        await self._overrides.refresh()
        # A write holds only if nobody has written since our read, so that no change is lost.
        for _ in range(_ATTEMPTS):
            [record] = await self._table.stored.read([record_id])
            old = read_account(record) if record else None
            attributes = (old.attributes if old and not asked.replace else {}) | given
            if old and reader.only_mask(caller):
                # Without the value, the account keeps the hashes that it has.
                kept = {name.decode(): text.decode() for name, text in reader.checked(attributes)}
                account = Account.model_validate(old.model_dump() | {"attributes": kept})
            else:
                entry = reader.entry(reader.only_value(caller), attributes)
                subjects = KeyBuckets(reader, self._overrides).to_store(entry)
                account = Account.model_validate_json(reader.record(entry, subjects))
            expected = b"" if asked.replace else record or ABSENT
            if await self._table.stored.write([(record_id, expected, account.record())]):
                break
        else:
            raise StoreError("others keep changing this account; try again")
        audit.record(by, f"set {_words(account)}")
        await self._table.refresh()
        warnings = sorted(reader.warnings(account.pairs))
        warnings += [] if record else reader.lacks(account.attributes)
        return {"account": _shown(account, readers), "created": not record, "warnings": warnings}

    async def load(self, asked: AccountImport, by: str) -> dict[str, Any]:
        """Write whole accounts. Each record is an exported one, or else has the caller's value."""
        await self._masks.agree()
        readers, found = self._readers(), []
        for position, record in enumerate(asked.records):
            if not position % _RECORDS_IN_A_TURN:
                await asyncio.sleep(0)
            try:
                found.append(readers.read(record))
            except ValueError as error:
                raise BadRecord(position, error) from None
        if found and not asked.dry_run:
            await self._write(found)
            domains = {each.domain if isinstance(each, Account) else each[0].name for each in found}
            audit.record(by, f"imported {len(found)} accounts for {listing(sorted(domains))}")
            await self._table.refresh()
        ids = [each.id if isinstance(each, Account) else each[1].id for each in found]
        exported = [each for each in found if isinstance(each, Account)]
        given: dict[AccountReader, list[Pair]] = defaultdict(list)
        for reader, entry in (each for each in found if not isinstance(each, Account)):
            given[reader] += entry.pairs
        warnings = sorted(text for each in given for text in each.warnings(given[each]))
        days = BillingDays()
        if asked.billing_days != "ignore":
            _add_days(dict(zip(ids, found, strict=True)).values(), readers, days)
        is_listed = asked.billing_days == "list"
        return {
            "imported": len(found),
            "without_effect": sum(readers.state(each) != "active" for each in exported),
            "warnings": warnings if is_listed else warnings + days.warnings(),
            "ids": ids,
            **({"billing_days": days.by_limit} if is_listed else {}),
        }

    async def stored_days(self) -> BillingDays:
        """Gather the billing days of all accounts, a page at a time. Raises StoreError."""
        readers, days, cursor = self._readers(), BillingDays(), 0
        while readers.have_shared_months:
            cursor, records = await self._table.stored.page(cursor)
            page = list(records.values())
            for at in range(0, len(page), _RECORDS_IN_A_TURN):
                await asyncio.sleep(0)
                some = map(read_account, page[at : at + _RECORDS_IN_A_TURN])
                _add_days(filter(None, some), readers, days)
            if not cursor:
                break
        return days

    async def _write(self, found: list[tuple[AccountReader, Entry] | Account]) -> None:
        await self._overrides.refresh()
        changes, buckets_of = [], cache(partial(KeyBuckets, overrides=self._overrides))
        for position, each in enumerate(found):
            if not position % _RECORDS_IN_A_TURN:
                await asyncio.sleep(0)
            if isinstance(each, Account):
                changes.append((each.id.encode(), b"", each.record()))
            else:
                reader, entry = each
                record = reader.record(entry, buckets_of(reader).to_store(entry))
                changes.append((entry.id.encode(), b"", record))
        await self._table.stored.write(changes)

    async def page(self, asked: AccountPage) -> dict[str, Any]:
        readers, shown = self._readers(), []
        if asked.domain is not None:
            readers.of(asked.domain)  # A misspelt domain must not look like one with no accounts.
        search = AccountSearch(asked.search)
        ids = [] if asked.cursor else search.ids_as_key(readers, key_names(self._rules.current))
        by_key = zip(ids, await self._table.stored.read(ids), strict=True)
        own = {record_id: record for record_id, record in by_key if record}
        cursor, records = await self._candidates(search, asked.cursor)
        for position, (record_id, record) in enumerate((own | records).items()):
            if not position % _RECORDS_IN_A_TURN:
                await asyncio.sleep(0)
            if not (account := read_account(record)):
                blank = {"domain": "", "scope": "", "caller": "", "attributes": {}, "subjects": {}}
                shown.append(
                    {"id": record_id.decode(errors="replace"), **blank, "state": UNREADABLE}
                )
            elif asked.domain in (None, account.domain) and (
                record_id in own or search.finds(account)
            ):
                shown.append(_shown(account, readers))
        return {"cursor": cursor, "accounts": shown, "total": len(self._table.packed)}

    async def _candidates(
        self, search: AccountSearch, cursor: int
    ) -> tuple[int, dict[bytes, bytes]]:
        """Return the next cursor, and the next records that a search may find."""
        for _ in range(_PAGES_IN_A_SEARCH):
            cursor, page = await self._table.stored.page(cursor)
            records = {key: record for key, record in page.items() if search.may_find(record)}
            if records or not cursor:
                break
        return cursor, records

    async def remove(self, asked: AccountRemoval, by: str) -> dict[str, Any]:
        wanted = list(asked.ids)
        if asked.caller:
            reader = self._readers().of(asked.caller.domain)
            wanted.append(await account_id(self._table, reader, asked.caller.attributes))
        ids = [each.encode() for each in dict.fromkeys(wanted)]
        records = await self._table.stored.read(ids)
        removed = await self._table.stored.write([(each, b"", b"") for each in ids])
        for each in map(read_account, filter(None, records)):
            audit.record(by, f"removed {_words(each) if each else 'an unreadable account'}")
        await self._table.refresh()
        return {"removed": removed}


def _add_days(
    accounts: Iterable[tuple[AccountReader, Entry] | Account],
    readers: AccountReaders,
    days: BillingDays,
) -> None:
    """Add the days of those accounts that have an effect."""
    for each in accounts:
        if not isinstance(each, Account):
            reader, entry = each
            reader.shared_months.add_days(entry.pairs, days)
        elif readers.state(each) == "active":
            readers.of(each.domain).shared_months.add_days(each.pairs, days)


def _shown(account: Account, readers: AccountReaders) -> dict[str, Any]:
    return account.model_dump() | {"state": readers.state(account)}


def _words(account: Account) -> str:
    attributes = " ".join(f"{name}={value}" for name, value in account.attributes.items())
    return f"the account {account.caller} in {account.domain}: {attributes}"
