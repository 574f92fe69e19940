"""Sets, lists, imports and removes overrides."""

import asyncio
import time
from collections.abc import Container
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ratekeeper_server.control import audit
from ratekeeper_server.control.callers import Caller
from ratekeeper_server.control.catalog import Catalog
from ratekeeper_server.control.records import UNREADABLE, BadRecord, Import, Page
from ratekeeper_server.limiter.override_record import (
    Override,
    OverrideId,
    Ruling,
    override_id,
    read_override,
    scope_of,
)
from ratekeeper_server.limiter.override_table import RESET, OverrideTable
from ratekeeper_server.limiter.override_terms import with_terms
from ratekeeper_server.model import INLINE, Algorithm
from ratekeeper_server.rules.files.quantities import duration_us
from ratekeeper_server.rules.wording.masking import caller_label
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.records import PAGE
from ratekeeper_server.text import listing


class NewOverride(Caller, Ruling):
    """Asks for a caller to get other terms."""

    duration: str | None = None


class Removal(BaseModel):
    """Names the overrides to remove, by id or by caller."""

    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[OverrideId], Field(max_length=PAGE)] = []
    caller: Caller | None = None


class Overrides:
    """The operations on overrides that the admin port offers."""

    def __init__(self, catalog: Catalog, store: Store, table: OverrideTable) -> None:
        self._catalog, self._store, self._table = catalog, store, table
        self._secret = store.script.keys.secret

    async def set(self, asked: NewOverride, by: str) -> dict[str, Any]:
        if asked.until and asked.until <= time.time():
            raise ValueError("that time has passed")
        await self._catalog.refresh()
        overrides = await self._write(self._made_from(asked))
        await self._lift_bans(asked, {each.limit for each in overrides})
        for each in overrides:
            until = (
                f" until {datetime.fromtimestamp(each.until, UTC):%F %T} UTC" if each.until else ""
            )
            audit.record(by, f"set {_words(each)}{until} for {_place(each)}")
        return {"overrides": self._shown(overrides)}

    async def _lift_bans(self, caller: NewOverride, labels: Container[str]) -> None:
        """End the caller's bans if it gets a new rate, since they were earned under the old one."""
        if caller.exempt or caller.block:
            return
        keys = self._store.script.keys
        for limit, subject in self._catalog.buckets(caller):
            if limit.block_us and limit.label in labels:
                key = keys.counter(self._table.since_reset(limit), subject)
                await self._store.call(keys.tag(key), "UNLINK", keys.ban(limit, key))

    def _made_from(self, asked: NewOverride) -> list[Override]:
        ruling = asked.model_dump(include=set(Ruling.model_fields))
        if asked.duration is not None:
            if asked.until:
                raise ValueError("give a duration or a time, not both")
            ruling["until"] = time.time() + duration_us(asked.duration) / 1e6
        matches = self._catalog.buckets(asked)
        if not (asked.exempt or asked.block):
            wants_slots = asked.concurrency is not None
            alike = [m for m in matches if (m[0].algorithm is Algorithm.semaphore) == wants_slots]
            matches = alike or matches[:1]
            if len(labels := dict.fromkeys(limit.label for limit, _ in matches)) > 1:
                raise ValueError(f"say which limit to change: {listing(labels, ' or ')}")
            with_terms(matches[0][0], asked.terms)
        made = [
            Override(
                id=override_id(limit, subject, self._secret),
                domain=limit.domain,
                limit=limit.label,
                scope=scope_of(limit, self._secret),
                caller=caller_label(limit, subject, self._secret),
                **ruling,
            )
            for limit, subject in matches
        ]
        return list({each.id: each for each in made}.values())

    async def _write(self, overrides: list[Override]) -> list[Override]:
        """Each goes in front of the caller's older ones, which return if they outlast it."""
        ids = [each.id.encode() for each in overrides]
        records = zip(overrides, await self._table.stored.read(ids), strict=True)
        merged = {new.id: record and read_override(record) for new, record in records}
        for new in overrides:
            older = [old, *old.then] if (old := merged[new.id]) else []
            merged[new.id] = new.with_rulings([new, *new.then, *older]) or new
        written = [each for each in merged.values() if each]
        await self._table.stored.write([(each.id.encode(), b"", each.record()) for each in written])
        await self._table.sync()
        return written

    async def load(self, asked: Import, by: str) -> dict[str, Any]:
        """Each record is an exported one, or else what `set` takes."""
        await self._catalog.refresh()
        overrides: list[Override] = []
        callers: list[tuple[NewOverride, set[str]]] = []
        for position, record in enumerate(asked.records):
            await asyncio.sleep(0)  # decisions come first
            try:
                if "id" in record:
                    overrides.append(Override.model_validate(record))
                else:
                    made = self._made_from(new := NewOverride.model_validate(record))
                    overrides += made
                    limits = [self._catalog.find(each.domain, each.limit) for each in made]
                    if banning := {each.label for each in limits if each and each.block_us}:
                        callers.append((new, banning))
            except ValueError as error:
                raise BadRecord(position, error) from None
        given = len(overrides)
        overrides = [left for each in overrides if (left := each.with_rulings([each, *each.then]))]
        if overrides and not asked.dry_run:
            await self._write(overrides)
            for caller, labels in callers:
                await self._lift_bans(caller, labels)
            places = listing(dict.fromkeys(f"{each.domain}/{each.limit}" for each in overrides))
            audit.record(by, f"imported {len(overrides)} overrides for {places}")
        idle = sum(self._state(each) != "active" for each in overrides)
        return {"imported": len(overrides), "without_effect": idle, "ended": given - len(overrides)}

    async def page(self, asked: Page) -> dict[str, Any]:
        cursor, records = await self._table.stored.page(asked.cursor)
        await self._catalog.refresh()
        found = {
            key: read_override(record)
            for key, record in records.items()
            if not key.startswith(RESET)
        }
        shown = self._shown([each for each in found.values() if each])
        blank: dict[str, Any] = dict.fromkeys(Override.model_fields)
        blank.update(domain="", limit="", caller="", terms="")
        shown += [
            blank | {"id": key.decode(errors="replace"), "state": UNREADABLE}
            for key, each in found.items()
            if not each
        ]
        await self._table.sync()
        return {"cursor": cursor, "total": len(self._table), "overrides": shown}

    async def remove(self, asked: Removal, by: str) -> dict[str, Any]:
        await self._catalog.refresh()
        matches = self._catalog.buckets(asked.caller) if asked.caller else []
        own = [override_id(limit, subject, self._secret) for limit, subject in matches]
        ids = [each.encode() for each in dict.fromkeys(asked.ids + own)]
        records = await self._table.stored.read(ids)
        removed = await self._table.stored.write([(each, b"", b"") for each in ids])
        for each in map(read_override, filter(None, records)):
            what = f"{_words(each)} for {_place(each)}" if each else "an unreadable override"
            audit.record(by, f"removed {what}")
        await self._table.sync()
        return {"removed": removed}

    def _shown(self, overrides: list[Override]) -> list[dict[str, Any]]:
        return [
            each.model_dump()
            | {
                "terms": "; then ".join(map(_words, (each, *each.then))),
                "state": self._state(each),
            }
            for each in overrides
        ]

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


def _words(ruling: Ruling) -> str:
    terms = ruling.terms._asdict().items()
    given = [(key, value) for key, value in terms if value is not None and value is not False]
    return ", ".join(key if value is True else f"{key} {value}" for key, value in given)


def _place(override: Override) -> str:
    return f"{override.caller} in {override.domain}/{override.limit}"
