"""Notes in Redis which buckets the masked callers that were shown stand for."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b
from typing import NoReturn

from ratekeeper_server.control.catalog import Catalog
from ratekeeper_server.control.mask_record import (
    MOST_BUCKETS,
    MaskRecord,
    StoredBucket,
    mask_id,
    read_mask_record,
)
from ratekeeper_server.control.masks import Masks, Sighting
from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import join
from ratekeeper_server.rules.wording.masking import (
    caller_label,
    caller_pairs,
    has_masks,
    shown_caller,
)
from ratekeeper_server.store.link import StoreError


class MaskWriter:
    """Writes the records by which any instance can act on a masked caller."""

    def __init__(self, masks: Masks, catalog: Catalog, table: OverrideTable) -> None:
        self._masks, self._catalog, self._table = masks, catalog, table

    async def run(self) -> NoReturn:
        """Note the callers of each report."""
        while True:
            sightings = await self._masks.take()
            try:
                await self._write(sightings)
            except StoreError:  # The engine reports an outage, and the logged callers wait.
                for each in sightings:
                    if each.is_lasting:
                        self._masks.hold(each)

    async def note(self, targets: Iterable[Target]) -> None:
        """Note the callers in an answer to an operator. A full Redis must not hold that back."""
        sightings = {}
        for each in targets:
            if each.subject is not None:
                caller = shown_caller(each.limit, each.subject, self._masks.key)
                if each.limit.label and has_masks(caller):
                    sightings[each.override] = Sighting(each.limit, each.subject, caller, True)
        with suppress(StoreError):
            await self._write(list(sightings.values()))

    async def _write(self, sightings: list[Sighting]) -> None:
        if not sightings:
            return
        if any(not self._catalog.find(*each.limit.full_name) for each in sightings):
            await self._catalog.refresh()  # An inline limit may be new.
        ids = [mask_id(each.limit.domain, each.caller) for each in sightings]
        known = dict(
            zip(ids, map(read_mask_record, await self._masks.stored.read(ids)), strict=True)
        )
        changes = []
        for record_id, each in zip(ids, sightings, strict=True):
            await asyncio.sleep(0)  # Decisions come first.
            known[record_id] = record = self._record(each).after(known[record_id])
            changes.append((record_id, record.model_dump_json().encode(), each.is_lasting))
        await self._masks.stored.write(changes)

    def _record(self, sighting: Sighting) -> MaskRecord:
        limit, subject, _, _ = sighting
        key, table = self._masks.key, self._table
        values = join(*[text for pair in sorted(caller_pairs(limit, subject)) for text in pair])
        targets = [
            Target.of(bucket, caller_label(*bucket, key), table)
            for bucket in self._catalog.of_same_caller(limit, subject, MOST_BUCKETS)
        ]
        return MaskRecord(
            values=blake2b(values, digest_size=8, key=key, person=b"values").hexdigest(),
            buckets=[StoredBucket.of(each, table) for each in targets],
        )
