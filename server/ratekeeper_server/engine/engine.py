"""What the front ends see: one way in, whatever Redis's topology."""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from ratekeeper_server.engine.cluster import Cluster
from ratekeeper_server.engine.job import Awaited, Chore, Job
from ratekeeper_server.engine.lane import Lane
from ratekeeper_server.engine.overload import PAUSE_BACKLOG, Overload
from ratekeeper_server.engine.tally import Tally
from ratekeeper_server.model import RELEASE, TAKE, Charge, Outcome
from ratekeeper_server.store.connection import IsCluster, Store
from ratekeeper_server.store.leases import hold_charges, read_lease_id


class Engine:
    def __init__(self, store: Store) -> None:
        self.tally = Tally()
        self.adjust: Callable[[list[Charge]], list[Charge]] | None = (
            None  # while there are overrides
        )
        self.knows_overrides = False  # until then, a verdict might be wrong
        self._store = store
        self._overload = Overload()
        self._lane = Lane(store, self.tally, self._overload, self.give_back)
        self._cluster: Cluster | None = None
        self._enqueue: Callable[[Job, list[Charge], float], None] = self._lane.submit

    @property
    def _lanes(self) -> Sequence[Lane]:
        return list(self._cluster.shards.values()) if self._cluster else [self._lane]

    @property
    def is_ready(self) -> bool:
        """Whether the script has run, at some time, wherever it will be needed."""
        return all(lane.has_connected for lane in self._lanes)

    @property
    def knows_topology(self) -> bool:
        return self._lane.has_connected or self._cluster is not None

    @property
    def is_down(self) -> bool:
        """Whether Redis, or one of its shards, is known not to answer."""
        return any(
            lane.is_down for lane in (self._cluster.owners if self._cluster else self._lanes)
        )

    @property
    def _backlog(self) -> int:
        if self._cluster:  # One slow shard must not shut out the others' keys.
            return min(each.backlog for each in self._cluster.owners) * len(self._cluster.shards)
        return self._lane.backlog

    def must_pause(self) -> bool:
        """Return whether so much is waiting that no more calls should be read for now."""
        return self._backlog > PAUSE_BACKLOG

    def must_shed(self, timeout: float) -> bool:
        """Return whether unread calls with this timeout could not be answered in time."""
        return self._overload.must_shed(self._backlog, timeout)

    def count_shed(self) -> None:
        self.tally.totals["shed_connections"] += 1

    def submit(self, job: Job, charges: list[Charge], timeout: float = inf) -> None:
        if not charges:
            self.tally.unmatched += 1
            job.charges, job.holds = charges, None
            job.decided([])
        elif self.knows_overrides or charges[0][3] != TAKE:
            self.tally.requests += 1
            self._enqueue(job, self.adjust(charges) if self.adjust else charges, timeout)
        else:
            job.charges, job.holds = charges, None
            job.give_up("Redis has not been read yet", self.tally)

    async def ask(self, charges: list[Charge], is_counted: bool) -> list[Outcome]:
        """For operators, with charges that are adjusted already. Raises StoreError."""
        job = Awaited(is_counted)
        self.tally.requests += is_counted
        self._enqueue(job, charges, inf)
        return await job.result

    async def run(self) -> None:
        """Keep the connections open. Raises StoreUnfit if Redis is wrong for us from the start."""
        try:
            await self._lane.run()
        except IsCluster as found:
            self._cluster = Cluster(self._store, self.tally, self._overload, self.give_back)
            self._cluster.assign(found.owners)
        self._enqueue = self._cluster.submit
        self._lane.hand_over(self._enqueue)
        await self._cluster.follow()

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
            self._enqueue(Chore(), hold_charges(job.holds, RELEASE), inf)
