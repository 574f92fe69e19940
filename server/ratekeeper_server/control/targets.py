"""A bucket that an operator acts on, whether its caller was named by value or by mask."""

from typing import NamedTuple

from ratekeeper_server.charges import by_hash
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.matching.matcher import Bucket
from ratekeeper_server.store.keys import DIGEST_SIZE, Keys, key_name


class Target(NamedTuple):
    """One caller in one limit, known by its hashes."""

    limit: Limit
    caller: str  # This is the caller's label.
    override: bytes  # This is the id that its override has, or would have.
    counter: bytes | None  # This is its key's digest, which a mask does not always lead to.
    subject: bytes | None = None  # Only a caller that was named by its values has this.
    is_own: bool = True  # Otherwise everyone shares the bucket, and the caller only meets it.

    @classmethod
    def of(cls, bucket: Bucket, caller: str, table: OverrideTable) -> Target:
        limit, subject = bucket
        hashed = table.hashed(table.since_reset(limit), subject)
        return cls(limit, caller, hashed[DIGEST_SIZE:], hashed[:DIGEST_SIZE], subject)

    @property
    def bucket(self) -> Bucket:
        """The bucket for a look. Without a counter, that still tells the terms in force."""
        if self.subject is not None:
            return self.limit, self.subject
        return by_hash(self.limit), (self.counter or bytes(DIGEST_SIZE)) + self.override

    def key(self, keys: Keys) -> bytes:
        assert self.counter
        return key_name(keys.heads[self.limit.algorithm], self.counter)
