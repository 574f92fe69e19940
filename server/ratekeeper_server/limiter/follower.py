"""Keeps a worker's copy of some records in step with Redis, so that decisions need not ask it."""

import asyncio
import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, Final, NoReturn, Protocol

from ratekeeper_server.engine import Engine
from ratekeeper_server.store.connection import StoreUnfit
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import FEED_PAGE, PAGE, RecordStore

log = logging.getLogger(__name__)

POLL_SECONDS: Final = 0.25


class Copy(Protocol):
    """Records in the form that a decision needs."""

    def __len__(self) -> int: ...

    def put(self, record_id: bytes, record: bytes | None) -> None:
        """Take in a record as Redis has it now, which is None if it has been removed."""


class Follower[C: Copy](ABC):
    """Reads all of a collection once, and from then on only what its feed says has changed."""

    def __init__(
        self, stored: RecordStore, engine: Engine, after: Follower[Any] | None = None
    ) -> None:
        """If these come `after` other records, `are_known` and `refresh` cover those too."""
        self._after = after
        self.stored = stored
        self.are_known = False  # Until the records are, a verdict might be wrong.
        self._engine = engine
        self._table = self._empty()
        self._last_change: bytes | None = None
        self._syncing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._table)

    @abstractmethod
    def _empty(self) -> C:
        """Return a copy that has no records yet."""

    def _publish(self) -> None:  # noqa: B027 (optional)
        """Work out whatever follows from the copy, which has just changed."""

    async def _purge(self) -> None:  # noqa: B027 (optional)
        """Remove from Redis whatever has ended, if these records can end."""

    async def follow(self) -> NoReturn:
        """Raises StoreUnfit if we have no right to read the records."""
        while not self._engine.knows_topology or (
            self._after is not None and not self._after.are_known
        ):
            await asyncio.sleep(0.005)
        has_warned = False
        while True:
            try:
                await self.sync()
                await self._purge()
                has_warned = False
            except StoreError as error:
                if isinstance(error, StoreUnfit) and not self.are_known:
                    raise
                # The engine reports an outage itself.
                if not has_warned and not (self.are_known and self._engine.is_down):
                    name = self.stored.collection.name
                    effect = "the last ones stay" if self.are_known else "there are no verdicts"
                    log.error("the %s cannot be read, so %s: %s", name, effect, error)
                has_warned = True
            await asyncio.sleep(POLL_SECONDS)

    async def refresh(self) -> None:
        """Catch up if that can be done, since the caller's own keys may be on another shard."""
        if self._after is not None:
            await self._after.refresh()
        if not self.are_known:
            await self.sync()
        elif not self._engine.is_down:
            with suppress(StoreError):
                await self.sync()

    async def sync(self) -> None:
        """Catch up with every change that Redis has now. Raises StoreError."""
        async with self._syncing:
            while True:
                changes = await self.stored.changes(self._last_change) if self.are_known else None
                if changes is None:
                    return await self._load()
                if changes:
                    await self._reread([each for _, ids in changes for each in ids])
                    self._last_change = changes[-1][0]
                if len(changes) < FEED_PAGE:
                    return

    async def _reread(self, ids: list[bytes]) -> None:
        for at in range(0, len(ids), PAGE):
            some = ids[at : at + PAGE]
            for record_id, record in zip(some, await self.stored.read(some), strict=True):
                self._table.put(record_id, record)
            self._publish()

    async def _load(self) -> None:
        if self._after is not None and not self._after.are_known:
            await self._after.sync()
        last_change, table, cursor = await self.stored.last_change(), self._empty(), 0
        while True:
            cursor, records = await self.stored.page(cursor)
            for record_id, record in records.items():
                table.put(record_id, record)
            if not cursor:
                break
        if len(self) and last_change is None:
            name = self.stored.collection.name
            log.error("Redis has lost its %d %s; import them again", len(self), name)
        self._table, self._last_change = table, last_change
        self.are_known = True
        self._publish()
