"""Ends tasks that use Redis."""

import asyncio
from collections.abc import Collection
from typing import Any


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel tasks until they end, since redis-py can lose a cancellation while it connects."""
    while running := [each for each in tasks if each.cancel()]:
        await asyncio.wait(running, timeout=0.1)
