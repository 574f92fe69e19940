"""Lets an operator's request wait for the limiter's verdict."""

import asyncio
from collections.abc import Callable

from ratekeeper_server.limiter import Verdict
from ratekeeper_server.store.link import StoreError


class Awaited:
    """A replier whose verdict can be awaited. If there is none, that raises StoreError."""

    def __init__(self) -> None:
        self.verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()

    def reply(self, verdict: Verdict) -> bool:
        if not self.verdict.done():
            self.verdict.set_result(verdict)
        return True

    def fail(self, reason: str) -> None:
        if not self.verdict.done():
            self.verdict.set_exception(StoreError(reason))

    def if_unheard(self, undo: Callable[[], object]) -> None:
        """An operator's request takes no slots, so there is nothing to undo."""
