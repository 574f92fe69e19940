"""The key of masked values, and what masked callers stand for, in Redis (see lua/masks.lua)."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Final

from ratekeeper_server.store.connection import Store

SOURCE: Final = files("ratekeeper_server").joinpath("lua", "masks.lua").read_text("utf-8")
MOST_PASSING: Final = 2000
PASSING_SECONDS: Final = 3600
MOST_LASTING: Final = 10_000
LASTING_SECONDS: Final = 7 * 86_400


class MaskStore:
    """Reads and writes the key and the records. Each method raises StoreError."""

    def __init__(self, store: Store) -> None:
        self._store = store
        named = store.script.keys.named
        self._key = named("mask-key")
        self._records = [named(name) for name in ("masks", "masks-passing", "masks-lasting")]

    async def agree_on_key(self, own: bytes) -> bytes:
        """Return the key that Redis has. If it has none, it gets this one."""
        # Reading comes first, since a full or read-only Redis refuses even a SET that does nothing.
        [key] = await self._store.call(0, "MGET", self._key)
        if not key:
            await self._store.call(0, "SET", self._key, own, "NX")
            [key] = await self._store.call(0, "MGET", self._key)
        return bytes(key or own)[:64]  # BLAKE2b takes no longer key.

    async def read(self, ids: Sequence[bytes]) -> list[bytes | None]:
        return list(await self._store.call(0, "HMGET", self._records[0], *ids))

    async def write(self, records: Sequence[tuple[bytes, bytes, bool]]) -> None:
        """Write each record under its id, with whether it is lasting."""
        sizes = MOST_PASSING, PASSING_SECONDS, MOST_LASTING, LASTING_SECONDS
        words = (word for name, text, lasts in records for word in (name, text, b"%d" % lasts))
        await self._store.call(0, "EVAL", SOURCE, 3, *self._records, *sizes, *words)
