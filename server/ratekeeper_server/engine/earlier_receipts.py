"""Honours receipts and reports from before a database behind one address was given shards.

A single Redis has one key for a receipt. With shards, each hash tag of its counts has a copy (see
cross_slot.py). So the single key is looked for first, and turned into those copies if it is there.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from ratekeeper_server.charges import REDEEM, TAKE, Outcome, by_column, one_by_one
from ratekeeper_server.engine.cross_slot import Shards
from ratekeeper_server.engine.job import Job
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

_AT_ONCE: Final = 16  # Each takes one of the pool's connections.


class EarlierReceipts:
    """Prepares settlements and reports, and then hands each to `proceed`."""

    def __init__(self, shards: Shards, store: Store, proceed: Callable[[Job], None]) -> None:
        self._shards, self._store, self._proceed = shards, store, proceed
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._moving: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.

    def submit(self, job: Job) -> None:
        limit, subject, _, _ = one_by_one(job.charges)[0]
        look = job.copy()
        look.charges, look.listener = by_column([(limit, subject, 0, TAKE)]), self
        look.context = job
        self._shards.submit(look)

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        _, left, _, _, _ = outcomes[0]
        if left:  # A receipt's key uses up its limit of 1.
            return self._proceed(job.context)
        moving = asyncio.create_task(self._move_and_proceed(job.context))
        self._moving.add(moving)
        moving.add_done_callback(self._moving.discard)

    def failed(self, job: Job, reason: str) -> None:
        """Proceed all the same, so that the shard's queue keeps whatever is owed."""
        self._proceed(job.context)

    async def _move_and_proceed(self, job: Job) -> None:
        async with self._turns:
            with suppress(StoreError):
                await self._move(job)
        self._proceed(job)

    async def _move(self, job: Job) -> None:
        call, script = self._store.call, self._store.script
        limit, _, _, action = receipt = one_by_one(job.charges)[0]
        key, (own_tag, *tags) = script.counter_keys(job.charges)[0], script.tags(job.charges)
        [stored] = await call(own_tag, "MGET", key)
        # Only the worker that removes a receipt may copy it, or it could be settled twice. A
        # report's key says that it has been counted, and so must stay.
        if stored is None or (action == REDEEM and not await call(own_tag, "UNLINK", key)):
            return
        for tag in set(tags):
            [copy] = script.counter_keys(by_column([script.moved_to(receipt, tag)]))
            await call(tag, "SET", copy, stored, "PX", limit.period_us // 1000)
