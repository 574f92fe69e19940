"""What is stored of a masked caller: the hashes of its buckets, and never its values."""

import json
from collections.abc import Iterable
from hashlib import blake2b
from typing import Final, NamedTuple

from pydantic import BaseModel

from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.wording.masking import mask_in
from ratekeeper_server.store.keys import DIGEST_SIZE

MOST_BUCKETS: Final = 16


class StoredBucket(NamedTuple):
    """One bucket. The stamps tell whether its hashes are still the limit's."""

    limit: str
    caller: str
    reference: str  # This finds the variant that the caller had.
    override: str
    override_stamp: str
    counter: str
    counter_stamp: str

    @classmethod
    def of(cls, target: Target, table: OverrideTable) -> StoredBucket:
        limit, caller, override, counter, *_ = target
        override_stamp, counter_stamp = _stamps(limit, table)
        hashes = override.hex(), override_stamp, (counter or b"").hex(), counter_stamp
        return cls(limit.label, caller, limit.reference.hex(), *hashes)

    def target(self, limit: Limit, table: OverrideTable) -> Target | None:
        """Return the bucket in this limit, unless the limit has since got another `per`."""
        override_stamp, counter_stamp = _stamps(limit, table)
        if override_stamp != self.override_stamp:
            return None
        counter = bytes.fromhex(self.counter) if counter_stamp == self.counter_stamp else None
        return Target(limit, self.caller, bytes.fromhex(self.override), counter)


def _stamps(limit: Limit, table: OverrideTable) -> tuple[str, str]:
    hashed = table.hashed(table.since_reset(limit), b"stamp")
    return hashed[DIGEST_SIZE:][:4].hex(), hashed[:4].hex()


class MaskRecord(BaseModel):
    """The buckets of all that were shown as one masked caller."""

    values: str  # This longer hash tells apart the values that happen to share a mask.
    is_ambiguous: bool = False
    buckets: list[StoredBucket]

    def after(self, older: MaskRecord | None) -> MaskRecord:
        """Return this record, with what an earlier one knew of other limits."""
        if not older:
            return self
        own = {each.limit for each in self.buckets}
        others = [each for each in older.buckets if each.limit not in own]
        return MaskRecord(
            values=self.values,
            is_ambiguous=older.is_ambiguous or older.values != self.values,
            buckets=(self.buckets + others)[:MOST_BUCKETS],
        )


def read_mask_record(record: bytes | None) -> MaskRecord | None:
    try:
        return MaskRecord.model_validate_json(record) if record else None
    except ValueError:
        return None


def mask_id(domain: str, caller: Iterable[tuple[str, str]]) -> bytes:
    """Return a record's id, whatever the attributes' order and the case of a header's name."""
    pairs = sorted(
        (name.lower() if name.lower().startswith("header:") else name, mask_in(value) or value)
        for name, value in caller
    )
    return blake2b(json.dumps([domain, pairs]).encode(), digest_size=12).hexdigest().encode()
