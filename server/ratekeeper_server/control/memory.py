"""How full Redis is, as the guard against floods of new keys measures it."""

from typing import NamedTuple

from ratekeeper_server.control.findings import ROOM_FIX, Finding
from ratekeeper_server.engine.room import CROWDED
from ratekeeper_server.store.connection import Store


class Memory(NamedTuple):
    """One server's bytes in use, and its cap, which is 0 if it has none or hides it."""

    used: int
    cap: int

    @property
    def fill(self) -> float:
        return self.used / self.cap if self.cap else 0

    def crowding(self) -> Finding | None:
        """Return a warning if the server is so full that limits may be closed."""
        if self.fill < CROWDED:
            return None
        effect = f"from {CROWDED:.0%}, limits that make many keys are closed to new callers"
        text = f"{self} in use; {effect}"
        return Finding("memory", "warning", text, ROOM_FIX, "Redis is nearly full")

    def __str__(self) -> str:
        used = f"{self.used / 2**20:,.1f} MB"
        return f"{used} of {self.cap / 2**20:,.1f} MB ({self.fill:.0%})" if self.cap else used


async def fullest(store: Store) -> Memory:
    """Return the memory of the primary that is nearest to its cap. Raises StoreError."""
    async with store.attempt():
        nodes = await store.topology.primaries()
    found = [Memory(*await store.memory(node)) for node in nodes]
    return max(found, key=lambda each: (each.fill, each.used))
