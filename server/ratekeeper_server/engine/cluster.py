"""Redis Cluster: a queue for each primary, and in each round one script call for each hash tag.

Shards behind one address are a cluster whose tags all have that one owner.

While a slot migrates, Redis runs a call only if its keys are all on the old node, or if it has a
single key. So that tag's requests are then split by key, and each part is asked where it lives.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import inf
from time import monotonic
from typing import Final, NoReturn

from ratekeeper_server.charges import ONCE, PAUSE, REDEEM, Charges, Kind, plan_of
from ratekeeper_server.engine.cross_slot import CrossSlotRequest, Home, has_receipt
from ratekeeper_server.engine.earlier_receipts import EarlierReceipts
from ratekeeper_server.engine.job import UNROUTED, Job
from ratekeeper_server.engine.retry_queue import is_owed
from ratekeeper_server.engine.shard_queue import ShardQueue, in_batches
from ratekeeper_server.engine.surroundings import Surroundings
from ratekeeper_server.model import Limit
from ratekeeper_server.notices import notice
from ratekeeper_server.store.connection import MOVE_CHECK_PAUSE
from ratekeeper_server.store.link import Link, Redirection, StoreError
from ratekeeper_server.store.topology import Node

log = logging.getLogger(__name__)

RETRY_PAUSE: Final = 0.005
# A tag counts as migrating for this many seconds after Redis last said so.
MIGRATION_MEMORY: Final = 1.0

# Added to a tag, in `Job.route`.
_ALONE: Final = 256
_ASKING: Final = 512


@lru_cache(maxsize=4096)
def _unpausable(limit: Limit) -> Limit:
    return replace(limit, pausable=False) if limit.pausable else limit


def _without_pauses(charges: Charges) -> Charges:
    """Leave out the key that has a pause, since a call with two keys would get no verdict."""
    plan, subjects, costs = charges
    if PAUSE in plan.actions:
        return charges
    return plan_of(tuple(map(_unpausable, plan.limits)), plan.actions), subjects, costs


class _Shard(ShardQueue):
    node: Node

    def __init__(self, cluster: Cluster, node: Node) -> None:
        name = "Redis" if cluster.has_one_address else f"the shard at {node[0]}:{node[1]}"
        super().__init__(cluster.around, cluster, name, node)
        self.has_connected = cluster.is_ready  # Once ready, the service stops for no mistake.
        self._cluster = cluster
        self.task = asyncio.create_task(self.run())

    async def _connect(self) -> Link:
        owners = self._cluster.owners
        tag = owners.index(self) if self in owners else 0
        return await self._store.connect_to_shard(self.node, tag, self._finish_round)

    def _send(self, link: Link, jobs: list[Job], charges: int) -> list[list[Job]]:
        by_route = defaultdict(list)
        for job in jobs:
            by_route[job.route].append(job)
        batches: list[list[Job]] = []
        for route, alike in by_route.items():
            if route & _ALONE:
                batches += [[job] for job in alike]
            else:
                batches += in_batches(alike, charges)
        asking = {index for index, batch in enumerate(batches) if batch[0].route & _ASKING}
        link.send([self._store.script.command(batch, self._closed) for batch in batches], asking)
        return batches

    def _redirected(self, batch: list[Job], redirection: Redirection) -> None:
        if redirection.kind == "RECONNECT":
            return super()._redirected(batch, redirection)
        if redirection.kind == "CROSSSLOT":  # Splitting the call any further would not be atomic.
            notice("Redis ignores hash tags; give the database the standard hashing policy")
            for job in batch:
                self._drop(job, "Redis ignores hash tags")
            return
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
            if not job.listener and job.deadline < inf:  # Its deadline has passed.
                if not is_owed(job):
                    continue
                job = job.detached()
            elif job.deadline == inf and job.charges[0].kind is Kind.CHECK:
                job.deadline = monotonic() + self._store.timeout  # No caller may wait for ever.
            job.route, job.claims = tag, None
            if not was_alone or cluster.would_split(job):
                cluster.retry(job)
            elif kind == "ASK":
                job.route = tag | _ALONE | _ASKING
                target.submit(job)
            else:
                self._loop.call_later(RETRY_PAUSE, cluster.retry, job)


class Cluster:
    """The backend for Redis Cluster. It follows failovers and migrating slots."""

    def __init__(self, around: Surroundings, is_ready: bool) -> None:
        self.around, self.store, self.fallback = around, around.store, around.fallback
        self.is_ready = is_ready
        self.has_one_address = self.store.topology.has_shards_behind_one_address
        if self.has_one_address:
            log.info("Redis has shards behind its address, so each call keeps to one hash tag")
        self._earlier_receipts = EarlierReceipts(self, self.store, self._route)
        self.shards: dict[Node, _Shard] = {}
        self.owners: list[_Shard] = []  # They are by hash tag.
        self.migrating: dict[int, float] = {}  # We take these tags to be migrating until then.

    def shard(self, node: Node) -> _Shard:
        if node not in self.shards:
            self.shards[node] = _Shard(self, node)
        return self.shards[node]

    def assign(self, nodes: list[Node]) -> None:
        self.owners = [self.shard(node) for node in nodes]

    def submit(self, job: Job) -> None:
        if self.has_one_address and job.route == UNROUTED:
            actions = job.charges[0].actions
            if len(actions) > 1 and actions[0] in (REDEEM, ONCE):
                return self._earlier_receipts.submit(job)
        self._route(job)

    def _route(self, job: Job) -> None:
        tags = self.store.script.tags(job.charges)
        if len(tags) > 1:
            homes = self._homes(job, tags)
            # A receipt is always moved beside its counts. In a part, that has been done.
            needs_copies = has_receipt(job.charges[0]) and job.route == UNROUTED
            if needs_copies or len(set(homes)) > 1:
                return CrossSlotRequest(self, self.store.script, job, homes).start()
        self.submit_to(tags[0], job)

    def submit_to(self, tag: int, job: Job) -> None:
        job.route = tag
        if tag in self.migrating:
            job.route, job.charges = tag | _ALONE, _without_pauses(job.charges)
        self.owners[tag].submit(job)

    def _homes(self, job: Job, tags: list[int]) -> list[Home]:
        if not self.migrating or has_receipt(job.charges[0]):  # A receipt stays with its counts.
            return [(tag, b"") for tag in tags]
        keys = self.store.script.counter_keys(job.charges)
        return [
            (tag, key if tag in self.migrating else b"")
            for tag, key in zip(tags, keys, strict=True)
        ]

    def would_split(self, job: Job) -> bool:
        return len(set(self._homes(job, [job.route] * len(job.charges[1])))) > 1

    def retry(self, job: Job) -> None:
        if job.deadline > monotonic():
            self.submit(job)
        else:
            job.fail("its keys are moving to another shard")
            self.owners[job.route].retries.keep(job)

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
                shard.hand_over(self)
