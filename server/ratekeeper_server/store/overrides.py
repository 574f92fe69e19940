"""Overrides in Redis: records by id, and a feed of their changes (see lua/overrides.lua)."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any, Final, TypeAlias

from ratekeeper_server.store.connection import Store

SOURCE: Final = files("ratekeeper_server").joinpath("lua", "overrides.lua").read_text("utf-8")
PAGE: Final = 500  # records in one call, so that neither Redis nor a worker is held for long

Change: TypeAlias = tuple[bytes, bytes, bytes]
"""An id, the record that it must now have (empty for any), and the new one (empty for none)."""


class OverrideStore:
    """Each method raises StoreError."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._records = store.script.keys.named("overrides")
        self._feed = store.script.keys.named("changes")

    async def _call(self, *command: bytes | str | int) -> Any:
        return await self._store.call(0, *command)

    async def write(self, changes: Sequence[Change]) -> int:
        count = 0
        for at in range(0, len(changes), PAGE):
            words = [word for change in changes[at : at + PAGE] for word in change]
            count += await self._call("EVAL", SOURCE, 2, self._records, self._feed, *words)
        return count

    async def page(self, cursor: int) -> tuple[int, dict[bytes, bytes]]:
        """The next cursor, which is 0 at the end, and some records."""
        cursor, records = await self._call("HSCAN", self._records, cursor, "COUNT", PAGE)
        return cursor, records

    async def has_any(self) -> bool:
        return await self.page(0) != (0, {})

    async def read(self, ids: Sequence[bytes]) -> list[bytes | None]:
        return list(await self._call("HMGET", self._records, *ids))

    async def last_change(self) -> bytes | None:
        entries = await self._call("XREVRANGE", self._feed, "+", "-", "COUNT", 1)
        return entries[0][0] if entries else None

    async def changes(self, last: bytes | None) -> list[tuple[bytes, list[bytes]]] | None:
        """Each later change, with its ids. None if the feed no longer reaches back that far."""
        entries = await self._call("XRANGE", self._feed, last or "-", "+")
        if (entries[0][0] if entries else None) != last:
            return None
        return [(change, fields[b"ids"].split()) for change, fields in entries[1:]]
