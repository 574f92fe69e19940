"""One way to Redis, whatever its topology."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from ratekeeper_server.engine.cluster import Cluster
from ratekeeper_server.engine.job import Fallback, Job
from ratekeeper_server.engine.overload import PAUSE_BACKLOG
from ratekeeper_server.engine.room import Company
from ratekeeper_server.engine.shard_queue import ShardQueue
from ratekeeper_server.engine.surroundings import Surroundings
from ratekeeper_server.model import LimitName
from ratekeeper_server.store.connection import IsCluster, Store


class Engine:
    """The backend that starts with one Redis, and moves on when that proves to have shards."""

    def __init__(
        self,
        store: Store,
        fallback: Fallback | None = None,
        company: Company | None = None,
        name: str = "Redis",
    ) -> None:
        self._around = Surroundings(store, fallback, company)
        self.fallback, self.stats, self._overload = (
            fallback,
            self._around.stats,
            self._around.overload,
        )
        self._single = ShardQueue(self._around, self, name)
        self._cluster: Cluster | None = None
        self.submit: Callable[[Job], None] = self._single.submit

    @property
    def _queues(self) -> Sequence[ShardQueue]:
        return list(self._cluster.shards.values()) if self._cluster else [self._single]

    @property
    def is_ready(self) -> bool:
        """Whether the script has run, at some time, wherever it will be needed."""
        return all(queue.has_connected for queue in self._queues)

    @property
    def knows_topology(self) -> bool:
        return self._single.has_connected or self._cluster is not None

    @property
    def is_down(self) -> bool:
        """Whether Redis, or one of its shards, is known not to answer."""
        queues = self._cluster.owners if self._cluster else self._queues
        return any(queue.is_down for queue in queues)

    def answers(self, tag: int) -> bool:
        """Return whether the server that has this hash tag is connected, as far as is known."""
        queue = self._cluster.owners[tag] if self._cluster else self._single
        return queue.has_connected and not queue.is_down

    def closed_limits(self, only_own: bool = False) -> set[LimitName]:
        """Return the limits that make no new keys on some server, or those that we have closed."""
        rooms = [queue.room for queue in self._queues if queue.room]
        return {name for room in rooms for name in (room.closed_here if only_own else room.closed)}

    @property
    def backlog(self) -> int:
        """The requests that wait for lack of capacity, here or on the standby."""
        own = self._single.backlog
        if self._cluster:  # One slow shard must not shut out the others' keys.
            own = min(each.backlog for each in self._cluster.owners) * len(self._cluster.shards)
        return own + self.fallback.backlog if self.fallback else own

    def must_pause(self) -> bool:
        """Return whether so much is waiting that no more calls should be read for now."""
        return self.backlog > PAUSE_BACKLOG

    def must_shed(self, timeout: float, waited: float) -> bool:
        """Return whether calls that have waited so long unread could not be answered in time."""
        return self._overload.must_shed(self.backlog, timeout, waited)

    def count_shed(self) -> None:
        self.stats.events["shed_connections"] += 1

    async def run(self) -> None:
        """Keep the connections open. Raises StoreUnfit if Redis is wrong for us from the start."""
        try:
            await self._single.run()
        except IsCluster as found:
            self._cluster = Cluster(self._around, is_ready=self._single.has_connected)
            self._cluster.assign(found.owners)
        self.submit = self._cluster.submit
        self._single.hand_over(self._cluster)
        await self._cluster.follow()

    async def drain(self, grace: float) -> None:
        """Wait for queued work, such as releases, to be done."""
        give_up_at = monotonic() + grace
        while any(queue.is_busy for queue in self._queues) and monotonic() < give_up_at:
            await asyncio.sleep(0.01)
