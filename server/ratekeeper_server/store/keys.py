"""Key names: `<prefix>rk1{<tag>}<algorithm's letter><hash>`.

An override's layer adds its own ending to the name.

Stored counters depend on every detail here, so any change needs a new format version.
Without a prefix a name has 30 bytes, the most that fits Redis's 32-byte allocation.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Final

from ratekeeper_server.memo import CALLERS, Budget, Memo
from ratekeeper_server.model import Algorithm, Limit, join

FORMAT: Final = b"rk1"
DIGEST_SIZE: Final = 16
_HASH_LENGTH: Final = 22  # A digest has this length in base64.
_NO_MEMORY: Final = Budget(0)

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
        self._tag_numbers = {
            heads[number]: number for heads in self.heads.values() for number in range(len(tags))
        }
        self._names = lru_cache(maxsize=16_384)(self._key_names)

    def named(self, name: str) -> bytes:
        """For what is not a counter. These are all under the first tag."""
        return b"%b%b{%b}:%b" % (self._prefix, FORMAT, self._first_tag, name.encode())

    def _key_names(self, counter: bytes, algorithm: Algorithm) -> "KeyNames":
        hasher = blake2b(join(counter), digest_size=DIGEST_SIZE, key=self.secret)
        return KeyNames(hasher, self.heads[algorithm], is_reused=algorithm is not Algorithm.receipt)

    def of(self, limit: Limit) -> "KeyNames":
        return self._names(limit.counter, limit.algorithm)

    def ban(self, limit: Limit, counter_key: bytes) -> bytes:
        digest = digest_in(counter_key)
        # A ban placed in shadow must not be enforced when the limit later is.
        banned = digest[:-1] + bytes([digest[-1] ^ limit.shadow])
        return key_name(self.heads[Algorithm.ban], banned)

    def tag(self, key: bytes) -> int:
        """Return the number of a counter key's hash tag."""
        return self._tag_numbers[key[:-_HASH_LENGTH]]


class KeyNames(Memo[bytes, bytes]):
    """Gives the key of each subject in one counter."""

    __slots__ = ("_hasher", "_heads")

    def __init__(self, hasher: blake2b, heads: list[bytes], is_reused: bool) -> None:
        super().__init__(CALLERS if is_reused else _NO_MEMORY)
        self._hasher, self._heads = hasher, heads

    def __missing__(self, subject: bytes) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(subject)
        key = key_name(self._heads, hasher.digest())
        return self.keep(subject, key, (200 if self else 1000) + len(subject))


def key_name(heads: list[bytes], digest: bytes) -> bytes:
    return heads[digest[0]] + b2a_base64(digest)[:_HASH_LENGTH]


def digest_in(key: bytes) -> bytes:
    return a2b_base64(key[-_HASH_LENGTH:] + b"==")
