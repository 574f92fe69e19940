"""Sets, lists, imports and removes overrides."""

import asyncio
import time
from typing import Annotated, Any, Final

from pydantic import BaseModel, ConfigDict, Field

from ratekeeper_server.control import audit
from ratekeeper_server.control.callers import Caller
from ratekeeper_server.control.finder import Finder
from ratekeeper_server.control.override_index import terms_of
from ratekeeper_server.control.override_removal import Removal, end_of
from ratekeeper_server.control.records import UNREADABLE, BadRecord, Import, Page
from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter.override_record import (
    Override,
    Ruling,
    read_override,
    scope_of,
)
from ratekeeper_server.limiter.override_table import RESET, OverrideTable
from ratekeeper_server.limiter.override_terms import with_terms
from ratekeeper_server.model import INLINE, Algorithm, Limit
from ratekeeper_server.rules.files.quantities import duration_us
from ratekeeper_server.rules.wording.description import settings_of
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import PAGE
from ratekeeper_server.text import listing

_ATTEMPTS: Final = 20
_RECORDS_IN_A_TURN: Final = 5  # After this many, waiting decisions come first.


class NewOverride(Caller, Ruling):
    """Asks for a caller to get other terms."""

    duration: str | None = None


class Search(BaseModel):
    """Asks for a part of the overrides that have each of some words, in order."""

    model_config = ConfigDict(extra="forbid")

    search: Annotated[str, Field(max_length=500)] = ""
    offset: Annotated[int, Field(ge=0)] = 0
    count: Annotated[int, Field(ge=0, le=PAGE)] = 50


class Overrides:
    """The operations on overrides that the admin port offers."""

    def __init__(self, finder: Finder, store: Store, table: OverrideTable) -> None:
        self._finder, self._catalog = finder, finder.catalog
        self._store, self._table = store, table
        self._secret = store.script.keys.secret

    async def set(self, asked: NewOverride, by: str) -> dict[str, Any]:
        if asked.until and asked.until <= time.time():
            raise ValueError("that time has passed")
        await self._finder.refresh()
        targets = await self._targets(asked)
        overrides = self._made_from(asked, targets)
        older = await self._rulings_of(overrides)
        overrides = await self._write(overrides, older)
        await self._lift_bans(_with_bans_to_lift(asked, targets))
        await self._finder.note(targets)
        for each in overrides:
            audit.record(by, f"set {terms_of(each)}{end_of(each)} for {_place(each)}")
        warnings = [*self._catalog.slips(asked), *_kept_burst(asked, targets[0].limit)]
        warnings += [text for each in overrides for text in _lost_terms(each, older[each.id])]
        # A check that brings its own limit does not meet the access list.
        if (access := self._catalog.access(asked)) and not all(t.limit.source for t in targets):
            warnings.append(f"no override applies while the access list says `{access}`")
        return {"overrides": list(map(self._shown, overrides)), "warnings": warnings}

    async def _lift_bans(self, targets: list[Target]) -> None:
        keys = self._store.script.keys
        for each in targets:
            key = each.key(keys)
            await self._store.call(keys.tag(key), "UNLINK", keys.ban(each.limit, key))

    async def _targets(self, asked: NewOverride) -> list[Target]:
        """Return the caller's buckets to which these terms apply."""
        targets = await self._finder.own(asked)
        if asked.exempt or asked.block:
            return targets
        wants_slots = asked.concurrency is not None
        alike = [t for t in targets if (t.limit.algorithm is Algorithm.semaphore) == wants_slots]
        targets = alike or targets[:1]
        if len(labels := dict.fromkeys(each.limit.label for each in targets)) > 1:
            raise ValueError(f"say which limit to change: {listing(labels, ' or ')}")
        with_terms(targets[0].limit, asked.terms)
        return targets

    def _made_from(self, asked: NewOverride, targets: list[Target]) -> list[Override]:
        ruling = asked.model_dump(include=set(Ruling.model_fields))
        if asked.duration is not None:
            if asked.until:
                raise ValueError("give a duration or a time, not both")
            ruling["until"] = time.time() + duration_us(asked.duration) / 1e6
        return [
            Override(
                id=each.override.hex(),
                domain=each.limit.domain,
                limit=each.limit.label,
                scope=scope_of(each.limit, self._secret),
                caller=each.caller,
                **ruling,
            )
            for each in {each.override: each for each in targets}.values()
        ]

    async def _rulings_of(self, overrides: list[Override]) -> dict[str, list[Ruling]]:
        """Return what is stored for the same callers, by id, with the ruling in force first."""
        records = await self._table.stored.read([each.id.encode() for each in overrides])
        return {
            new.id: [old, *old.then] if record and (old := read_override(record)) else []
            for new, record in zip(overrides, records, strict=True)
        }

    async def _write(
        self, overrides: list[Override], older: dict[str, list[Ruling]]
    ) -> list[Override]:
        """Store each override over its caller's older ones, which return if they outlast it."""
        merged: dict[str, Override] = {}
        for new in overrides:
            beneath = [last, *last.then] if (last := merged.get(new.id)) else older[new.id]
            merged[new.id] = new.with_rulings([new, *new.then, *beneath]) or new
        written = list(merged.values())
        await self._table.stored.write([(each.id.encode(), b"", each.record()) for each in written])
        await self._table.sync()
        return written

    async def load(self, asked: Import, by: str) -> dict[str, Any]:
        """Import records, each of which is an exported override or what `set` takes."""
        await self._finder.refresh()
        overrides: list[Override] = []
        banned: list[Target] = []
        for position, record in enumerate(asked.records):
            if not position % _RECORDS_IN_A_TURN:
                await asyncio.sleep(0)
            try:
                if "id" in record:
                    overrides.append(Override.model_validate(record))
                else:
                    targets = await self._targets(new := NewOverride.model_validate(record))
                    overrides += self._made_from(new, targets)
                    banned += _with_bans_to_lift(new, targets)
            except ValueError as error:
                raise BadRecord(position, error) from None
        given = len(overrides)
        overrides = [left for each in overrides if (left := each.with_rulings([each, *each.then]))]
        if overrides and not asked.dry_run:
            await self._write(overrides, await self._rulings_of(overrides))
            await self._lift_bans(banned)
            places = listing(dict.fromkeys(f"{each.domain}/{each.limit}" for each in overrides))
            audit.record(by, f"imported {len(overrides)} overrides for {places}")
        idle = sum(self._state(each) != "active" for each in overrides)
        return {"imported": len(overrides), "without_effect": idle, "ended": given - len(overrides)}

    async def page(self, asked: Page) -> dict[str, Any]:
        cursor, records = await self._table.stored.page(asked.cursor)
        await self._catalog.refresh()
        shown = [self._listed(*each) for each in records.items() if not each[0].startswith(RESET)]
        await self._table.sync()
        return {"cursor": cursor, "total": len(self._table), "overrides": shown}

    async def search(self, asked: Search) -> dict[str, Any]:
        await self._finder.refresh()
        index = self._finder.index
        lines = await index.search(list(map(self._finder.spellings, asked.search.split())))
        records = await index.records(lines[asked.offset : asked.offset + asked.count])
        shown = [self._listed(*each) for each in records.items()]
        return {"found": len(lines), "total": len(index), "overrides": shown}

    async def remove(self, asked: Removal, by: str) -> dict[str, Any]:
        await self._finder.refresh()
        targets = await self._finder.own(asked.caller) if asked.caller else []
        own = [each.override.hex() for each in targets]
        ids = [each.encode() for each in dict.fromkeys(asked.ids + own)]
        records = dict(zip(ids, await self._table.stored.read(ids), strict=True))
        for record in filter(None, records.values()):
            asked.check(read_override(record))
        removed = 0
        for record_id in ids:
            removed += await self._remove_from(record_id, records[record_id], asked, by)
        await self._table.sync()
        return {"removed": removed}

    async def _remove_from(
        self, record_id: bytes, record: bytes | None, asked: Removal, by: str
    ) -> int:
        """Remove the rulings that are meant from one record, and return how many there were.

        The write holds only if nobody has written since our read, so that no change is lost.
        """
        for _ in range(_ATTEMPTS):
            if not record:
                return 0
            new, words = b"", ["an unreadable override"]
            if old := read_override(record):
                meant, left = asked.split(old)
                new = left.record() if left else b""
                words = [f"{terms_of(each)} for {_place(old)}" for each in meant]
            if not words or await self._table.stored.write([(record_id, record, new)]):
                for each in words:
                    audit.record(by, f"removed {each}")
                return len(words)
            [record] = await self._table.stored.read([record_id])
        raise StoreError("others keep changing this override; try again")

    def _listed(self, record_id: bytes, record: bytes) -> dict[str, Any]:
        if override := read_override(record):
            return self._shown(override)
        blank: dict[str, Any] = dict.fromkeys(Override.model_fields)
        blank.update(domain="", limit="", caller="", terms="")
        return blank | {"id": record_id.decode(errors="replace"), "state": UNREADABLE}

    def _shown(self, override: Override) -> dict[str, Any]:
        terms = "; then ".join(map(terms_of, (override, *override.then)))
        return override.model_dump() | {"terms": terms, "state": self._state(override)}

    def _state(self, override: Override) -> str:
        if override.end <= time.time():
            return "it has ended"
        limit = self._catalog.find(override.domain, override.limit)
        if limit is None:
            is_inline = override.limit.startswith(INLINE)
            return "no request has brought its limit lately" if is_inline else "its limit has gone"
        if override.scope != scope_of(limit, self._secret):
            return "it was made for another `per`, or with another secret"
        try:
            if not (override.exempt or override.block):
                with_terms(limit, override.terms)
        except ValueError as error:
            return f"it does not fit: {error}"
        return "active"


def _with_bans_to_lift(asked: NewOverride, targets: list[Target]) -> list[Target]:
    """Return the buckets whose bans a new rate ends, since they were earned under the old one."""
    is_rate = not (asked.exempt or asked.block)
    return [each for each in targets if is_rate and each.limit.block_us and each.counter]


def _kept_burst(asked: NewOverride, limit: Limit) -> list[str]:
    """Say so if a new rate keeps the rule's burst, which may go on refusing the caller."""
    if asked.rate is None or asked.burst is not None or not limit.has_burst:
        return []
    burst = settings_of(with_terms(limit, asked.terms)).get("burst")
    return [f"the burst stays at the rule's {burst}; give a burst to change it"] if burst else []


def _lost_terms(new: Override, older: list[Ruling]) -> list[str]:
    """Name each rate that a block or exemption has replaced, so that it can be set again."""
    return [
        f"{terms_of(each)} for {_place(new)} is deleted, since the new override lasts at least "
        "as long; if you remove the new one, set the old one again"
        for each in older
        if (new.block or new.exempt)
        and not (each.block or each.exempt)
        and time.time() < each.end <= new.end
    ]


def _place(override: Override) -> str:
    return f"{override.caller} in {override.domain}/{override.limit}"
