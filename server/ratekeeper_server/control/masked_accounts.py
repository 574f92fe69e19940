"""Finds an account by the mask under which it is listed."""

from ratekeeper_server.control.account_reader import AccountReader, AccountReaders
from ratekeeper_server.control.callers import Attributes, Caller, NotFound, ambiguous
from ratekeeper_server.control.key_buckets import KeyBuckets
from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter.account_record import Account, read_account
from ratekeeper_server.limiter.account_table import AccountTable
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.store.keys import DIGEST_SIZE
from ratekeeper_server.text import quoted


async def account_by_mask(table: AccountTable, reader: AccountReader, mask: str) -> Account | None:
    """Read all the accounts, a page at a time. Raises ValueError if several have the mask."""
    found: dict[str, Account] = {}
    cursor, wanted = 0, mask.encode()
    while True:
        cursor, records = await table.stored.page(cursor)
        for each in map(read_account, (text for text in records.values() if wanted in text)):
            if each and each.scope == reader.scope and each.caller.endswith(mask):
                found[each.id] = each
        if len(found) > 1:
            raise ambiguous([(reader.rules.by.decode(), mask)])
        if not cursor:
            return next(iter(found.values()), None)


async def account_id(table: AccountTable, reader: AccountReader, attributes: Attributes) -> str:
    """Return the id of the account that a value or a mask stands for. Raises ValueError."""
    if not (mask := reader.only_mask(attributes)):
        return reader.id_of(reader.only_value(attributes))
    if account := await account_by_mask(table, reader, mask):
        return account.id
    raise NotFound(f"no account is listed under the masked value {quoted(mask)}; give the real one")


class MaskedAccounts:
    """Leads from an account's mask to the buckets whose hashes the account keeps."""

    def __init__(
        self, rules: LiveRules, secret: bytes, table: AccountTable, overrides: OverrideTable
    ) -> None:
        self._rules, self._secret, self._table, self._overrides = rules, secret, table, overrides
        self._latest: tuple[object, Account | None] = None, None

    async def targets(self, asked: Caller, limits: list[Limit]) -> list[Target]:
        """Return the key's own buckets among these limits, if the caller is an account's key."""
        try:
            reader = AccountReaders(self._rules.current, self._secret).of(asked.domain)
        except NotFound:
            return []
        mask = reader.only_mask(asked.attributes)
        if not (mask and (account := await self._account(reader, mask))):
            return []
        labels = {each.label for each in limits if reader.rules.by in (each.per or ())}
        buckets = KeyBuckets(reader, self._overrides).of(account.pairs, account.subjects, None)
        return [
            Target(limit, account.caller, hashed[DIGEST_SIZE:], hashed[:DIGEST_SIZE])
            for limit, hashed in buckets
            if hashed and limit.is_hashed and limit.label in labels
        ]

    async def _account(self, reader: AccountReader, mask: str) -> Account | None:
        """Find the account with a mask. The dashboard polls, so that is kept until a change."""
        question = reader.scope, mask, await self._table.stored.last_change()
        if self._latest[0] != question:
            self._latest = question, await account_by_mask(self._table, reader, mask)
        return self._latest[1]
