"""Names callers without their values, under a key that all instances share."""

import asyncio
import os
from collections.abc import Container
from contextlib import suppress
from typing import Final, NamedTuple, NoReturn

from ratekeeper_server.engine import Engine
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.wording.masking import Shown, has_masks, shown_caller
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.masks import MaskStore

_KEY_SECONDS: Final = 1
_MOST_WAITING: Final = 200


class Sighting(NamedTuple):
    """A bucket whose masked caller has been shown to operators."""

    limit: Limit
    subject: bytes
    caller: Shown
    is_lasting: bool = False  # It is in the log, or an operator has asked about it.


class Masks:
    """Masks the callers that this worker reports, and holds them until they are noted in Redis."""

    def __init__(self, store: Store, engine: Engine) -> None:
        self.stored, self._engine = MaskStore(store), engine
        secret = store.script.keys.secret
        # Until Redis has answered, the key is this worker's own, so its masks cannot be guessed.
        self.key = secret or os.urandom(32)
        self._has_secret = self._is_agreed = bool(secret)
        self._waiting: dict[tuple[Limit, bytes], Sighting] = {}
        self._has_reported = asyncio.Event()

    def shown(self, limit: Limit, subject: bytes) -> Shown:
        """Return a bucket's caller, as attributes that an operator can give back."""
        caller = shown_caller(limit, subject, self.key)
        if limit.label and has_masks(caller):
            self.hold(Sighting(limit, subject, caller))
        return caller

    def hold(self, sighting: Sighting) -> None:
        """Keep a sighting for `take`. In a long outage, the logged ones push the others out."""
        waiting, bucket = self._waiting, (sighting.limit, sighting.subject)
        if bucket not in waiting or not waiting[bucket].is_lasting:
            waiting[bucket] = sighting
        if len(waiting) > _MOST_WAITING:
            del waiting[min(waiting, key=lambda each: waiting[each].is_lasting)]

    def reported(self, logged: Container[Shown]) -> None:
        """End a second's report, in which these callers were logged."""
        for bucket, each in self._waiting.items():
            if each.caller in logged:
                self._waiting[bucket] = each._replace(is_lasting=True)
        if self._waiting and not self._engine.is_down:
            self._has_reported.set()

    async def take(self) -> list[Sighting]:
        """Wait for a report that has masked callers, and hand those over."""
        await self._has_reported.wait()
        self._has_reported.clear()
        waiting, self._waiting = self._waiting, {}
        return list(waiting.values())

    async def agree(self) -> None:
        """Learn the shared key if that can be done, before a mask is stored or compared."""
        if not self._is_agreed:
            await self._read_key()

    async def _read_key(self) -> None:
        if not (self._has_secret or self._engine.is_down):
            with suppress(StoreError):  # The engine reports an outage.
                self.key = await self.stored.agree_on_key(self.key)
                self._is_agreed = True

    async def follow_key(self) -> NoReturn:
        """Keep to the key that Redis has, and restore it if Redis loses it."""
        while not self._engine.knows_topology:
            await asyncio.sleep(0.005)
        while True:
            await self._read_key()
            await asyncio.sleep(_KEY_SECONDS)
