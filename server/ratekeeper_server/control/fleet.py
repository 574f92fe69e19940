"""What all instances are doing. Each worker tells the others once a second, by Pub/Sub."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Final, NamedTuple, NoReturn

from redis import RedisError

from ratekeeper_server.control.instances import SILENT_AFTER, Instance, Report, summed_up, worker_of
from ratekeeper_server.control.traffic import BULK, Callers, Seconds
from ratekeeper_server.model import LimitName, join, split
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

HISTORY_SECONDS: Final = 300
CALLER_SECONDS: Final = 60
MAX_BYTES: Final = 8 << 20
REMEMBERED_SECONDS: Final = 3600  # An instance that has gone stays in view for this long.
MOST_REMEMBERED: Final = 2000  # This bounds the workers whose last report is kept.
_OVERHEAD_BYTES: Final = 150  # Keeping a report takes about this much beside its text.
_FORGOTTEN_AFTER: Final = 5  # A worker that misses this many reports in a row has gone.
_BYTES_IN_A_TURN: Final = 16 << 10  # After reading this much, waiting decisions come first.


class _Heard(NamedTuple):
    turn: int  # This many of our own reports had been published by then.
    closed: set[LimitName]


class Fleet:
    """Publishes this worker's reports, and keeps the recent ones of all instances."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.on_reset: Callable[[LimitName, bytes], Awaitable[None]] | None = None
        self._resets = store.script.keys.named(f"resets:{store.topology.database}")
        # Channels know nothing of databases.
        self.channel = store.script.keys.named(f"reports:{store.topology.database}")
        # The reports stay encoded until someone asks for them.
        self._reports: deque[tuple[float, bytes]] = deque()
        self._bytes = 0
        self._dropped_up_to = 0.0  # Large reports can cut the history short, which the page says.
        self._latest: dict[tuple[str, int], Report] = {}  # The longest silent worker comes first.
        self.can_publish = True
        # Each worker's last report through Redis. Their age is in our own reports, not in seconds,
        # so that an outage leaves them as they were.
        self._heard: dict[tuple[str, int], _Heard] = {}
        self._published = 0
        self.instance_count = self.worker_count = 1
        self.closed_limits: set[LimitName] = set()

    async def publish(self, report: Report) -> bool:
        """Return whether anyone has heard the report."""
        encoded = json.dumps(report, separators=(",", ":")).encode()
        heard_by = 0
        try:
            async with self._store.attempt():
                heard_by = await (await self._store.client()).publish(self.channel, encoded)
            self.can_publish = True
            self._published += bool(heard_by)
        except StoreError:
            self.can_publish = False
        if not heard_by:
            self.keep(encoded)  # At least this worker's own traffic still shows.
        return bool(heard_by)

    async def listen(self) -> NoReturn:
        while True:
            with suppress(StoreError, RedisError, OSError):
                async with self._store.attempt():
                    client = await self._store.client()
                async with client.pubsub() as channel:
                    async with self._store.attempt():
                        await channel.subscribe(self.channel, self._resets)
                    # Our own reports come every second, unless this connection is dead.
                    while message := await channel.get_message(timeout=SILENT_AFTER):
                        if message["type"] == "message":
                            await self._hear(message["channel"], message["data"])
            await asyncio.sleep(0.25)

    async def _hear(self, channel: bytes, message: bytes) -> None:
        if channel == self.channel:
            self._count(self.keep(message))
        elif self.on_reset:
            domain, label, key = split(message)
            await self.on_reset((domain.decode(), label.decode()), key)

    async def announce_reset(self, name: LimitName, key: bytes) -> None:
        """Tell every worker that a bucket's key was cleared, for its standby. Raises StoreError."""
        async with self._store.attempt():
            client = await self._store.client()
            await client.publish(self._resets, join(*map(str.encode, name), key))

    def _count(self, report: Report) -> None:
        """Keep up with how many instances and workers there are, and what they have closed."""
        worker = worker_of(report)
        closed = {(domain, label) for domain, label in report.get("closed_here", ())}
        known = self._heard.pop(worker, None)
        if not report.get("stopped"):
            self._heard[worker] = _Heard(self._published, closed)
        oldest = next(iter(self._heard.values()), None)
        is_stale = oldest and oldest.turn < self._published - _FORGOTTEN_AFTER
        if is_stale or worker not in self._heard or not known or known.closed != closed:
            since = self._published - _FORGOTTEN_AFTER
            self._heard = {key: each for key, each in self._heard.items() if each.turn >= since}
            self.worker_count = len(self._heard) or 1
            self.instance_count = len({instance for instance, _ in self._heard}) or 1
            self.closed_limits = {name for each in self._heard.values() for name in each.closed}

    def keep(self, report: bytes) -> Report:
        """Add a report to the history, and return its fields."""
        now, reports = time.time(), self._reports
        reports.append((now, report))
        self._bytes += len(report) + _OVERHEAD_BYTES
        while reports and (self._bytes > MAX_BYTES or reports[0][0] < now - HISTORY_SECONDS):
            self._dropped_up_to, dropped = reports.popleft()
            self._bytes -= len(dropped) + _OVERHEAD_BYTES
        fields: Report = json.loads(report)
        latest, worker = self._latest, worker_of(fields)
        latest.pop(worker, None)
        latest[worker] = _brief(fields) | {"heard_at": now}
        while len(latest) > MOST_REMEMBERED or (
            next(iter(latest.values()))["heard_at"] < now - REMEMBERED_SECONDS
        ):
            del latest[next(iter(latest))]
        return fields

    async def _since(self, start: float) -> AsyncIterator[Report]:
        """Give the reports one by one, so that a long history is never in memory as objects."""
        unpaused = 0
        for heard_at, report in [each for each in self._reports if each[0] >= start]:
            yield json.loads(report) | {"heard_at": heard_at}
            unpaused += len(report)
            if unpaused > _BYTES_IN_A_TURN:
                unpaused = 0
                await asyncio.sleep(0)

    async def last_minute(self) -> list[Report]:
        return [_brief(each) async for each in self._since(time.time() - CALLER_SECONDS)]

    def instances(self, minute: list[Report], own: Report | None) -> list[Instance]:
        """Return all that were heard of. This worker's `own` state replaces its last report."""
        fresh = {worker_of(own): own | {"heard_at": time.time()}} if own else {}
        return summed_up((self._latest | fresh).values(), minute, self.can_publish)

    async def traffic(self, since: float) -> tuple[dict[str, Any], list[Report]]:
        """Return the dashboard's figures, and the last minute's reports for further use."""
        now, seconds, callers, minute = time.time(), Seconds(), Callers(), []
        async for report in self._since(min(since, now - CALLER_SECONDS)):
            if since < report["at"] < now - 1.5:  # Each worker reports just after a second ends.
                seconds.add(report)
            if report["heard_at"] >= now - CALLER_SECONDS:
                callers.add(report)
                minute.append(_brief(report))
        return {
            "now": now,
            "redis_ok": self.can_publish,
            "kept_for": round(now - self._dropped_up_to),
            "seconds": seconds.listed(),
            **callers.listed(),
        }, minute


def _brief(report: Report) -> Report:
    return {field: value for field, value in report.items() if field not in BULK}
