"""What the front ends see: one way in, whatever Redis's topology."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from ratekeeper_server.engine.job import Counts, Job
from ratekeeper_server.engine.lane import Lane
from ratekeeper_server.engine.spanning import Router
from ratekeeper_server.model import RELEASE, Charge
from ratekeeper_server.store.connection import IsCluster, Store
from ratekeeper_server.store.keys import TAGS
from ratekeeper_server.store.leases import hold_charges, read_lease_id


class Engine:
    def __init__(self, store: Store) -> None:
        self.counts = Counts()
        self._store = store
        self._lanes = [Lane(store, None, self.counts, self.give_back)]
        self._enqueue: Callable[[Job, list[Charge], float], None] = self._lanes[0].submit

    @property
    def is_ready(self) -> bool:
        """Whether the script has run, at some time, wherever it will be needed."""
        return all(lane.has_connected for lane in self._lanes)

    def submit(self, job: Job, charges: list[Charge], timeout: float = inf) -> None:
        if charges:
            self.counts.requests += 1
            self._enqueue(job, charges, timeout)
        else:
            self.counts.unmatched += 1
            job.charges, job.holds = charges, None
            job.decided([])

    async def run(self) -> None:
        """Keep the connections open. Raises StoreUnfit if Redis is wrong for us from the start."""
        try:
            await self._lanes[0].run()
        except IsCluster:
            first = self._lanes[0]
            self._lanes = [
                Lane(self._store, tag, self.counts, self.give_back) for tag in range(len(TAGS))
            ]
            self._enqueue = Router(self._store.script, self._lanes, self.give_back).submit
            first.hand_over(self._enqueue)
        await asyncio.gather(*[lane.run() for lane in self._lanes])

    async def drain(self, grace: float) -> None:
        """Wait for queued work, such as releases, to be done."""
        give_up_at = monotonic() + grace
        while any(lane.is_busy for lane in self._lanes) and monotonic() < give_up_at:
            await asyncio.sleep(0.01)

    def answer_later(self, job: Job, delay_us: int, answer: Callable[[], bool]) -> bool:
        """For `Job.decided`: hold the answer back until the request's turn."""

        def at_its_turn() -> None:
            if not answer():
                self.give_back(job)

        asyncio.get_running_loop().call_later(
            min(delay_us / 1e6, job.deadline - monotonic()), at_its_turn
        )
        return True

    def release(self, lease: bytes) -> None:
        """Free a lease's slots, with nobody waiting."""
        if holds := read_lease_id(lease):
            self.submit(Job(), hold_charges(holds, RELEASE))

    def give_back(self, job: Job) -> None:
        """Free slots whose lease nobody has learnt of."""
        if job.holds:
            self._enqueue(Job(), hold_charges(job.holds, RELEASE), inf)
