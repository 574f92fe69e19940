"""Each worker's copy of the overrides, so that a decision needs no round trip for them."""

import asyncio
import json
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

from ratekeeper_server.control.override import Terms, hasher_for, overridden
from ratekeeper_server.engine import Engine
from ratekeeper_server.model import RELEASE, TAKE, Charge, Limit, join
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.overrides import PAGE, OverrideStore

log = logging.getLogger(__name__)

POLL_SECONDS: Final = 0.25
RESET: Final = b"reset:"  # starts the id of a record that has a limit's generation

_Name = tuple[str, str]  # a domain, and a limit's label


class _Entry(NamedTuple):
    name: _Name
    terms: Terms
    until: float


@lru_cache(maxsize=4096)
def _entry(domain: str, limit: str, terms: Terms, until: float) -> _Entry:
    """Many overrides are alike, and then share one."""
    return _Entry((domain, limit), terms, until)


class _Table:
    def __init__(self) -> None:
        self.entries: dict[bytes, _Entry] = {}
        self.counts: Counter[_Name] = Counter()
        self.generations: dict[_Name, bytes] = {}
        self.endings: list[tuple[float, bytes]] = []  # a heap

    def put(self, record_id: bytes, record: bytes | None) -> None:
        fields = json.loads(record) if record else None
        if record_id.startswith(RESET):
            if fields:
                self.generations[fields["domain"], fields["limit"]] = fields["generation"].encode()
            return
        digest = bytes.fromhex(record_id.decode())
        if old := self.entries.pop(digest, None):
            self.counts[old.name] -= 1
        if fields:
            terms = Terms(**{key: fields[key] for key in Terms._fields if key in fields})
            entry = _entry(fields["domain"], fields["limit"], terms, fields.get("until", inf))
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
        self.is_loaded = False
        self._engine = engine
        self._secret = store.script.keys.secret
        self._table = _Table()
        self._last_change: bytes | None = None
        self._syncing = asyncio.Lock()
        self._prepared = lru_cache(maxsize=16_384)(self._prepare)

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
                if (
                    entry
                    and entry.until > time.time()
                    and (action == TAKE or not entry.terms.block)
                ):
                    with suppress(ValueError):  # the limit has become another kind
                        limit = overridden(limit, entry.terms)
                        cost = 0 if entry.terms.exempt else cost
            adjusted.append((limit, subject, cost, action))
        return adjusted

    async def follow(self) -> NoReturn:
        """Raises StoreUnfit if we have no right to read them."""
        has_warned = False
        while True:
            try:
                if self._engine.is_ready:
                    await self.sync()
                    await self._purge()
                has_warned = False
            except StoreUnfit as error:
                if not self.is_loaded:
                    raise
                if not has_warned:
                    log.error("the overrides cannot be read, so the last ones stay: %s", error)
                has_warned = True
            except StoreError:
                pass  # the engine reports an outage
            await asyncio.sleep(POLL_SECONDS if self.is_loaded else 0.005)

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
        self._table, self._last_change, self.is_loaded = table, last_change, True
        self._publish()

    def _publish(self) -> None:
        self._prepared.cache_clear()
        is_needed = self._table.entries or self._table.generations
        self._engine.adjust = self.apply if is_needed else None

    async def _purge(self) -> None:
        """Remove those that have ended, unless someone has just set them again."""
        endings, ids = self._table.endings, list[bytes]()
        while endings and endings[0][0] < time.time() and len(ids) < PAGE:
            ids.append(heappop(endings)[1].hex().encode())
        if ids:
            records = zip(ids, await self.stored.read(ids), strict=True)
            await self.stored.write(
                [
                    (record_id, record, b"")
                    for record_id, record in records
                    if record and json.loads(record).get("until", inf) < time.time()
                ]
            )
