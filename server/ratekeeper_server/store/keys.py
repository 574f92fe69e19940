"""Key names: `<prefix>rk1{<tag>}<algorithm's letter><hash>`.

An override's layer adds its own ending to the name.

Stored counters depend on every detail here, so any change needs a new format version.
Without a prefix a name has 30 bytes, the most that fits Redis's 32-byte allocation.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from hashlib import blake2b
from typing import Final

from redis.crc import key_slot

from ratekeeper_server.model import Algorithm, Limit, join

FORMAT: Final = b"rk1"
DIGEST_SIZE: Final = 16
_HASH_LENGTH: Final = 22  # A digest has this length in base64.

# Redis Cluster hash tags. The nth falls near the middle of the nth equal share of the slots.
TAGS: Final = b"18 Bh dj 1C d2 Sj uh dI 5E St Fn q6 F6 5f Wl FM".split()


class Keys:
    """Names the keys of one deployment."""

    def __init__(self, prefix: str = "", secret: str = "", tags: Sequence[bytes] = TAGS) -> None:
        self.secret = blake2b(secret.encode()).digest() if secret else b""
        # Enough to see that two secrets differ, and too short to confirm a guess.
        self.fingerprint = blake2b(self.secret, digest_size=2).hexdigest()
        self._prefix, self._first_tag = prefix.encode(), tags[0]
        # Indexed by a digest's first byte.
        self.heads = {
            algorithm: [
                b"%b%b{%b}%b" % (prefix.encode(), FORMAT, tags[byte % len(tags)], algorithm.value)
                for byte in range(256)
            ]
            for algorithm in Algorithm
        }
        # Braces in the prefix are a hash tag of their own, which then puts all keys in one slot.
        self.slots = list(map(key_slot, self.heads[Algorithm.ban][: len(tags)]))
        self._tag_numbers = {
            heads[number]: number for heads in self.heads.values() for number in range(len(tags))
        }

    def named(self, name: str) -> bytes:
        """Return the key of something that is not a counter. All such keys have the first tag."""
        return b"%b%b{%b}:%b" % (self._prefix, FORMAT, self._first_tag, name.encode())

    def hasher(self, limit: Limit) -> blake2b:
        """Return a hash that is waiting for a subject. Copy it for each one."""
        return blake2b(join(limit.counter), digest_size=DIGEST_SIZE, key=self.secret)

    def counter(self, limit: Limit, subject: bytes) -> bytes:
        hasher = self.hasher(limit)
        hasher.update(subject)
        return key_name(self.heads[limit.algorithm], hasher.digest())

    def ban(self, limit: Limit, counter_key: bytes) -> bytes:
        digest = digest_in(counter_key)
        # A ban placed in shadow must not be enforced when the limit later is.
        banned = digest[:-1] + bytes([digest[-1] ^ limit.shadow])
        return key_name(self.heads[Algorithm.ban], banned)

    def tag_of(self, digest: bytes) -> int:
        """Return the number of the hash tag under which this digest's keys are."""
        return self._tag_numbers[self.heads[Algorithm.ban][digest[0]]]

    def tag(self, key: bytes) -> int:
        """Return the number of a counter key's hash tag."""
        return self._tag_numbers[key[:-_HASH_LENGTH]]


def key_name(heads: list[bytes], digest: bytes) -> bytes:
    return heads[digest[0]] + b2a_base64(digest)[:_HASH_LENGTH]


def digest_in(key: bytes) -> bytes:
    return a2b_base64(key[-_HASH_LENGTH:] + b"==")
