"""Overrides and accounts in Redis: records by id, and a feed of changes (see lua/records.lua)."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Final, NamedTuple

from ratekeeper_server.store.connection import Store

SOURCE: Final = files("ratekeeper_server").joinpath("lua", "records.lua").read_text("utf-8")
# A call has this many records, so that neither Redis nor a worker is held for long.
PAGE: Final = 500
FEED_PAGE: Final = 200  # A call has this many entries of the feed.

ABSENT: Final = b"absent"
type Change = tuple[bytes, bytes, bytes]
"""A change is an id, the record that it must now have, and the new record (empty for none).

The record that it must have is empty for any, and ABSENT for none.
"""


class Collection(NamedTuple):
    """One kind of record, with the keys that hold it."""

    name: str  # It names the hash, and the records in messages.
    feed: str
    feed_length: int
    ids_per_entry: int


OVERRIDES: Final = Collection("overrides", "changes", 200, PAGE)
# Accounts change all day, so their feed must outlast a stall or a full read by far. Its entries
# are small, so that even a feed full of imports takes under 10 MB.
ACCOUNTS: Final = Collection("accounts", "account-changes", 20_000, 10)


class RecordStore:
    """Reads and writes one collection. Each method raises StoreError."""

    def __init__(self, store: Store, collection: Collection) -> None:
        self.collection = collection
        self._store = store
        self._records = store.script.keys.named(collection.name)
        self._feed = store.script.keys.named(collection.feed)

    async def _call(self, *command: bytes | str | int) -> Any:
        return await self._store.call(0, *command)

    async def write(self, changes: Sequence[Change]) -> int:
        """Return the number of records that were changed."""
        sizes = self.collection.feed_length, self.collection.ids_per_entry
        count = 0
        for at in range(0, len(changes), PAGE):
            words = [word for change in changes[at : at + PAGE] for word in change]
            count += await self._call("EVAL", SOURCE, 2, self._records, self._feed, *sizes, *words)
        return count

    async def page(self, cursor: int) -> tuple[int, dict[bytes, bytes]]:
        """Return the next cursor, which is 0 at the end, and some records."""
        cursor, records = await self._call("HSCAN", self._records, cursor, "COUNT", PAGE)
        return cursor, records

    async def has_any(self) -> bool:
        return await self.page(0) != (0, {})

    async def read(self, ids: Sequence[bytes]) -> list[bytes | None]:
        return list(await self._call("HMGET", self._records, *ids)) if ids else []

    async def last_change(self) -> bytes | None:
        entries = await self._call("XREVRANGE", self._feed, "+", "-", "COUNT", 1)
        return entries[0][0] if entries else None

    async def changes(self, last: bytes | None) -> list[tuple[bytes, list[bytes]]] | None:
        """Return up to FEED_PAGE later changes, each with its ids.

        This returns None if the feed no longer reaches back that far.
        """
        entries = await self._call("XRANGE", self._feed, last or "-", "+", "COUNT", FEED_PAGE + 1)
        if (entries[0][0] if entries else None) != last:
            return None
        return [(change, fields[b"ids"].split()) for change, fields in entries[1:]]
