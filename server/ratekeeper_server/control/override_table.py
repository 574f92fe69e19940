"""Each worker's copy of the overrides, so that a decision needs no round trip for them."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from heapq import heapify, heappop, heappush
from math import inf
from typing import Final, NamedTuple, NoReturn

from ratekeeper_server.control.override import (
    Generation,
    Override,
    Terms,
    hasher_for,
    overridden,
    read_override,
)
from ratekeeper_server.engine import Engine
from ratekeeper_server.model import RELEASE, TAKE, Charge, Limit, join
from ratekeeper_server.notices import notice
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.overrides import PAGE, OverrideStore

log = logging.getLogger(__name__)

POLL_SECONDS: Final = 0.25
RESET: Final = b"reset:"  # starts the id of a record that has a limit's generation

_Name = tuple[str, str]  # a domain, and a limit's label


class _Entry(NamedTuple):
    name: _Name
    periods: tuple[tuple[Terms, float], ...]  # terms and their end; the first ends first

    def terms(self) -> Terms | None:
        for terms, until in self.periods:
            if until == inf or until > time.time():
                return terms
        return None

    @property
    def until(self) -> float:
        return self.periods[0][1]


@lru_cache(maxsize=4096)
def _entry(domain: str, limit: str, periods: tuple[tuple[Terms, float], ...]) -> _Entry:
    """Many overrides are alike, and then share one."""
    return _Entry((domain, limit), periods)


class _Table:
    def __init__(self) -> None:
        self.entries: dict[bytes, _Entry] = {}
        self.counts: Counter[_Name] = Counter()
        self.generations: dict[_Name, bytes] = {}
        self.endings: list[tuple[float, bytes]] = []  # a heap

    def put(self, record_id: bytes, record: bytes | None) -> None:
        try:
            if not record_id.startswith(RESET):
                self._put_override(bytes.fromhex(record_id.decode()), record)
            elif record:
                reset = Generation.model_validate_json(record)
                self.generations[reset.domain, reset.limit] = reset.generation.encode()
        except ValueError:
            notice("an override cannot be read, and has no effect; `override list` shows it")

    def _put_override(self, digest: bytes, record: bytes | None) -> None:
        if old := self.entries.pop(digest, None):
            self.counts[old.name] -= 1
        if record:
            stored = Override.model_validate_json(record)
            periods = tuple((each.terms, each.end) for each in (stored, *stored.then))
            entry = _entry(stored.domain, stored.limit, periods)
            self.entries[digest] = entry
            self.counts[entry.name] += 1
            if entry.until < inf:
                heappush(self.endings, (entry.until, digest))
        if len(self.endings) > 2 * len(self.entries) + 1000:
            self.endings = [(e.until, key) for key, e in self.entries.items() if e.until < inf]
            heapify(self.endings)


class OverrideTable:
    def __init__(self, store: Store, engine: Engine) -> None:
        self.stored = OverrideStore(store)
        self._engine = engine
        self._secret = store.script.keys.secret
        self._table = _Table()
        self._last_change: bytes | None = None
        self._syncing = asyncio.Lock()
        self._prepared = lru_cache(maxsize=16_384)(self._prepare)

    @property
    def is_loaded(self) -> bool:
        return self._engine.knows_overrides

    def __len__(self) -> int:
        return len(self._table.entries)

    def _prepare(self, limit: Limit) -> tuple[Limit, blake2b | None]:
        name = limit.domain, limit.label
        if generation := self._table.generations.get(name):
            limit = replace(limit, counter=limit.counter + join(generation))
        return limit, hasher_for(limit, self._secret) if self._table.counts[name] else None

    def since_reset(self, limit: Limit) -> Limit:
        return self._prepared(limit)[0]

    def apply(self, charges: list[Charge]) -> list[Charge]:
        adjusted = []
        for limit, subject, cost, action in charges:
            limit, hasher = self._prepared(limit)
            if hasher and action < RELEASE:
                hasher = hasher.copy()
                hasher.update(subject)
                entry = self._table.entries.get(hasher.digest())
                terms = entry and entry.terms()
                if terms and (action == TAKE or not terms.block):
                    with suppress(ValueError):  # the limit has become another kind
                        limit = overridden(limit, terms)
                        cost = 0 if terms.exempt else cost
            adjusted.append((limit, subject, cost, action))
        return adjusted

    async def follow(self) -> NoReturn:
        """Raises StoreUnfit if we have no right to read them."""
        while not self._engine.knows_topology:
            await asyncio.sleep(0.005)
        has_warned = False
        while True:
            try:
                await self.sync()
                await self._purge()
                has_warned = False
            except StoreError as error:
                if isinstance(error, StoreUnfit) and not self.is_loaded:
                    raise
                # The engine reports an outage itself.
                if not has_warned and not (self.is_loaded and self._engine.is_down):
                    effect = "the last ones stay" if self.is_loaded else "there are no verdicts"
                    log.error("the overrides cannot be read, so %s: %s", effect, error)
                has_warned = True
            await asyncio.sleep(POLL_SECONDS)

    async def refresh(self) -> None:
        """Catch up if that can be done, since the caller's own keys may be on another shard."""
        if not self.is_loaded:
            await self.sync()
        elif not self._engine.is_down:
            with suppress(StoreError):
                await self.sync()

    async def sync(self) -> None:
        async with self._syncing:
            changes = await self.stored.changes(self._last_change) if self.is_loaded else None
            if changes is None:
                return await self._load()
            for change, ids in changes:
                for record_id, record in zip(ids, await self.stored.read(ids), strict=True):
                    self._table.put(record_id, record)
                self._last_change = change
                self._publish()

    async def _load(self) -> None:
        last_change, table, cursor = await self.stored.last_change(), _Table(), 0
        while True:
            cursor, records = await self.stored.page(cursor)
            for record_id, record in records.items():
                table.put(record_id, record)
            if not cursor:
                break
        if self._table.entries and last_change is None:
            log.error("Redis has lost its %d overrides; import them again", len(self))
        self._table, self._last_change = table, last_change
        self._engine.knows_overrides = True
        self._publish()

    def _publish(self) -> None:
        self._prepared.cache_clear()
        is_needed = self._table.entries or self._table.generations
        self._engine.adjust = self.apply if is_needed else None

    async def _purge(self) -> None:
        """Drop the terms that have ended, unless someone has just changed the record."""
        endings, due = self._table.endings, list[tuple[float, bytes]]()
        while endings and endings[0][0] < time.time() and len(due) < PAGE:
            due.append(heappop(endings))
        if not due:
            return
        ids, changes = [digest.hex().encode() for _, digest in due], []
        try:
            for record_id, record in zip(ids, await self.stored.read(ids), strict=True):
                if record and (old := read_override(record)) and old.end < time.time():
                    left = old.with_wishes([old, *old.then])
                    changes.append((record_id, record, left.record() if left else b""))
            await self.stored.write(changes)
        except StoreError:
            for each in due:
                heappush(endings, each)
            raise
