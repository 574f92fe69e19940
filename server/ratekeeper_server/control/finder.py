"""Finds the buckets of the caller that an operator names, by its values or by its masks."""

from collections.abc import Iterable
from typing import Final

from ratekeeper_server.control.callers import Caller, NotFound, ambiguous
from ratekeeper_server.control.catalog import Catalog
from ratekeeper_server.control.mask_record import mask_id, read_mask_record
from ratekeeper_server.control.mask_writer import MaskWriter
from ratekeeper_server.control.masked_accounts import MaskedAccounts
from ratekeeper_server.control.masks import Masks
from ratekeeper_server.control.override_index import OverrideIndex
from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter.override_record import read_override, scope_of
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.matching.matcher import Bucket
from ratekeeper_server.rules.wording.masking import caller_label, label_of, mask_in, mask_of
from ratekeeper_server.store.records import PAGE
from ratekeeper_server.text import quoted

_UNKNOWN: Final = (
    "give a masked caller with just the attributes that it was shown with, or give its real value"
)


class Finder:
    """Turns a caller into targets. Each operation starts with `refresh`."""

    def __init__(
        self,
        catalog: Catalog,
        masks: Masks,
        writer: MaskWriter,
        table: OverrideTable,
        index: OverrideIndex,
        accounts: MaskedAccounts,
        secret: bytes,
    ) -> None:
        self.catalog, self.index, self.note = catalog, index, writer.note
        self._masks, self._table, self._accounts, self._secret = masks, table, accounts, secret

    async def refresh(self) -> None:
        await self._masks.agree()
        await self.catalog.refresh()

    def target(self, bucket: Bucket) -> Target:
        return Target.of(bucket, caller_label(*bucket, self._masks.key), self._table)

    def spellings(self, word: str) -> list[str]:
        """Return what a word in a search may be listed as, since it may be a secret value."""
        values = word, word.partition("=")[2]
        texts = [each.encode(errors="replace") for each in values if each]
        # Release 0.1.0 made its masks under the secret, even if that was empty.
        keys = {self._masks.key, self._secret}
        return [word, *(mask_of(text, key) for text in texts for key in keys)]

    async def own(self, asked: Caller) -> list[Target]:
        """Return the caller's own buckets. Raises ValueError if it has none."""
        if asked.is_masked:
            return await self._behind_masks(asked)
        return list(map(self.target, self.catalog.buckets(asked)))

    async def own_and_shared(self, asked: Caller) -> list[Target]:
        """Return the caller's buckets, and the shared ones that such a request meets."""
        if asked.is_masked:
            return await self._behind_masks(asked)
        found = self.catalog.own_and_shared(asked)
        return [self.target(bucket)._replace(is_own=is_own) for bucket, is_own in found]

    async def _behind_masks(self, asked: Caller) -> list[Target]:
        """Ask all that may have shown the mask, since each may have meant another caller by it."""
        limits = self.catalog.named_limits(asked)
        found: list[Target] = []
        # An account comes first, since it has the caller's present plan.
        for source in self._accounts.targets, self._noted, self._overridden:
            known = {each.override for each in found}
            found += [each for each in await source(asked, limits) if each.override not in known]
        if not found:
            where = f"the limit {quoted(asked.limit)}" if asked.limit else quoted(asked.domain)
            who = quoted(label_of(tuple(asked.attributes)))
            raise NotFound(f"{who} is a masked value that {where} has not shown lately; {_UNKNOWN}")
        if len({each.override for each in found}) > len({each.limit.label for each in found}):
            raise ambiguous(asked.attributes)
        return found

    async def _noted(self, asked: Caller, limits: list[Limit]) -> list[Target]:
        [stored] = await self._masks.stored.read([mask_id(asked.domain, asked.attributes)])
        if not (record := read_mask_record(stored)):
            return []
        if record.is_ambiguous:
            raise ambiguous(asked.attributes)
        labels, found = {each.label for each in limits}, []
        for bucket in record.buckets:
            if bucket.limit in labels:
                reference = bytes.fromhex(bucket.reference)
                variants = self.catalog.variants(asked.domain, bucket.limit, reference)
                targets = list(filter(None, (bucket.target(v, self._table) for v in variants)))
                found += [each for each in targets if each.counter] or targets[:1]
        return found

    async def _overridden(self, asked: Caller, limits: list[Limit]) -> list[Target]:
        """Return the targets of the overrides that are listed under these masks."""
        masks = [[mask] for _, value in asked.attributes if (mask := mask_in(value))]
        records = await self.index.records((await self.index.search(masks))[:PAGE])
        by_name, found = {each.full_name: each for each in limits}, []
        for each in filter(None, map(read_override, records.values())):
            limit = by_name.get((each.domain, each.limit))
            is_current = limit and each.scope == scope_of(limit, self._secret)
            if limit and is_current and _is_label_of(each.caller, asked.attributes):
                found.append(Target(limit, each.caller, bytes.fromhex(each.id), None))
        return found


def _is_label_of(label: str, attributes: Iterable[tuple[str, str]]) -> bool:
    return label.lower() == label_of(tuple(attributes)).lower()
