"""Redis Cluster: a lane for each primary, and in each round one script call for each hash tag.

While a slot migrates, Redis runs a call only if its keys are all on the old node, or if it has a
single key. So that tag's requests are then split by key, and each part is asked where it lives.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Final, NoReturn

from ratekeeper_server.engine.debts import debt_of, is_owed
from ratekeeper_server.engine.job import PATIENCE, Job
from ratekeeper_server.engine.lane import Lane, in_batches
from ratekeeper_server.engine.overload import Overload
from ratekeeper_server.engine.spanning import Whole, has_receipt
from ratekeeper_server.engine.tally import Tally
from ratekeeper_server.model import TAKE, Charge
from ratekeeper_server.store.connection import MOVE_CHECK_PAUSE, Store
from ratekeeper_server.store.link import Link, Redirection, StoreError
from ratekeeper_server.store.topology import Node

RETRY_PAUSE: Final = 0.005
MIGRATION_MEMORY: Final = 1.0  # after Redis last said so

# Added to a tag, in `Job.route`.
_ALONE: Final = 256
_ASKING: Final = 512


class _Shard(Lane):
    def __init__(self, cluster: "Cluster", node: Node) -> None:
        super().__init__(cluster.store, cluster.tally, cluster.overload, cluster.give_back)
        self.name = f"the shard at {node[0]}:{node[1]}"
        self.node = node
        self.has_connected = cluster.is_ready  # from then on, no mistake stops the service
        self._cluster = cluster
        self.task = asyncio.create_task(self.run())

    async def _connect(self) -> Link:
        owners = self._cluster.owners
        tag = owners.index(self) if self in owners else 0
        return await self._store.connect_to_shard(self.node, tag, self._finish_round)

    def _send(self, link: Link, jobs: list[Job], charges: int) -> list[list[Job]]:
        by_route = defaultdict(list)
        for job in jobs:
            if not job.waiting:  # a debt
                job.route = self._store.script.tag(job.charges[0]) | _ALONE
            by_route[job.route].append(job)
        batches: list[list[Job]] = []
        for route, alike in by_route.items():
            if route & _ALONE:
                batches += [[job] for job in alike]
            else:
                batches += in_batches(alike, charges)
        asking = {index for index, batch in enumerate(batches) if batch[0].route & _ASKING}
        link.send([self._store.script.command(batch) for batch in batches], asking)
        return batches

    def _redirected(self, batch: list[Job], redirection: Redirection) -> None:
        cluster, tag = self._cluster, batch[0].route % _ALONE
        kind, port = redirection.kind, redirection.port
        target = cluster.shard((redirection.host or self.node[0], port)) if port else self
        if kind == "MOVED" and not batch[0].route & _ASKING:
            cluster.owners[tag] = target
            cluster.migrating.pop(tag, None)
        elif kind != "MOVED":
            cluster.migrating[tag] = monotonic() + MIGRATION_MEMORY
        was_alone = batch[0].route & _ALONE
        for job in batch:
            if not job.waiting:
                if not is_owed(job):
                    continue
                job = debt_of(job)
            elif job.deadline == inf and job.charges[0][3] == TAKE:
                job.deadline = monotonic() + self._store.timeout  # no caller may wait for ever
            job.route, job.waiting = tag, False
            if not was_alone or cluster.would_split(job):
                cluster.retry(job)
            elif kind == "ASK":
                job.route = tag | _ALONE | _ASKING
                target.submit(job, job.charges, job.timeout_left())
            else:
                self._loop.call_later(RETRY_PAUSE, cluster.retry, job)


class Cluster:
    def __init__(
        self, store: Store, tally: Tally, overload: Overload, give_back: Callable[[Job], None]
    ) -> None:
        self.store, self.tally, self.give_back = store, tally, give_back
        self.overload = overload
        self.script = store.script
        self.is_ready = False
        self.shards: dict[Node, _Shard] = {}
        self.owners: list[_Shard] = []  # by tag
        self.migrating: dict[int, float] = {}  # tags, and until when we take them to be

    def shard(self, node: Node) -> _Shard:
        if node not in self.shards:
            self.shards[node] = _Shard(self, node)
        return self.shards[node]

    def assign(self, nodes: list[Node]) -> None:
        self.owners = [self.shard(node) for node in nodes]

    def submit(self, job: Job, charges: list[Charge], timeout: float) -> None:
        tag = self.script.tag(charges[0])
        if len(charges) > 1:
            tags = [tag, *map(self.script.tag, charges[1:])]
            homes = self._homes(tags, charges)
            if len(set(homes)) > 1 or (has_receipt(charges) and not job.is_part):
                job.charges, job.holds = charges, None
                job.deadline = monotonic() + timeout * PATIENCE
                return Whole(self, job, homes).advance()
        self.submit_to(tag, job, charges, timeout)

    def submit_to(self, tag: int, job: Job, charges: list[Charge], timeout: float) -> None:
        job.route = tag | _ALONE if tag in self.migrating else tag
        self.owners[tag].submit(job, charges, timeout)

    def _homes(self, tags: list[int], charges: list[Charge]) -> list[tuple[int, bytes]]:
        """Charges with the same home can be in one script call."""
        if not self.migrating or has_receipt(charges):  # a receipt must stay with its counts
            return [(tag, b"") for tag in tags]
        return [
            (tag, self.script.digest(charge) if tag in self.migrating else b"")
            for tag, charge in zip(tags, charges, strict=True)
        ]

    def would_split(self, job: Job) -> bool:
        return len(set(self._homes([job.route] * len(job.charges), job.charges))) > 1

    def retry(self, job: Job) -> None:
        if job.timeout_left() > 0:
            self.submit(job, job.charges, job.timeout_left())
        else:
            job.give_up("its keys are moving to another shard", self.tally)
            self.owners[job.route].debts.keep(job)

    async def follow(self) -> NoReturn:
        """Keep up with failovers. Raises StoreUnfit if a shard is wrong for us from the start."""
        try:
            while True:
                await asyncio.sleep(MOVE_CHECK_PAUSE if self.is_ready else 0.01)
                self.is_ready |= all(shard.has_connected for shard in self.owners)
                with suppress(StoreError):
                    self.assign(await self.store.owners())
                self._tidy()
        finally:
            for shard in self.shards.values():
                shard.task.cancel()

    def _tidy(self) -> None:
        self.migrating = {tag: end for tag, end in self.migrating.items() if end > monotonic()}
        for node, shard in list(self.shards.items()):
            if shard.task.done():
                shard.task.result()
            if shard not in self.owners and (
                shard.is_down or not (shard.is_busy or self.migrating)
            ):
                del self.shards[node]
                shard.task.cancel()
                shard.hand_over(self.submit)
