"""The inline limits that applications have brought, in Redis (see lua/inline_uses.lua)."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Final

from ratekeeper_server.store.connection import Store

SOURCE: Final = files("ratekeeper_server").joinpath("lua", "inline_uses.lua").read_text("utf-8")
MOST_SEEN_ONCE: Final = 500
MOST_SEEN_AGAIN: Final = 2000
KEPT_SECONDS: Final = 35 * 86_400  # This outlasts a month's count, and the longest pause.


class InlineUseStore:
    """Reads and writes the records of uses. Each method raises StoreError."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._keys = [store.script.keys.named(name) for name in ("inline-once", "inline")]

    async def write(self, firsts: Sequence[bytes], repeats: Sequence[bytes]) -> None:
        sizes = MOST_SEEN_ONCE, MOST_SEEN_AGAIN, KEPT_SECONDS, len(firsts)
        await self._store.call(0, "EVAL", SOURCE, 2, *self._keys, *sizes, *firsts, *repeats)

    async def read(self) -> list[tuple[bytes, float, bool]]:
        """Return each record, the Unix time at which it was last seen, and whether it repeats."""
        found = []
        # Records move only from the first set to the second, so this order misses none.
        for position, key in enumerate(self._keys):
            words = await self._store.call(0, "ZRANGE", key, 0, -1, "WITHSCORES")
            scored = zip(words[::2], words[1::2], strict=True)
            found += [(record, float(seen), bool(position)) for record, seen in scored]
        return found
