"""Keeps one limit's new keys from filling a Redis, which would then evict other limits' counts.

Past `CROWDED` of its cap, each limit may fill a part of the room that was left. It is then closed:
it goes on counting the callers that have a key, and the standby judges its new ones.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from time import monotonic
from typing import Final, NoReturn, Protocol

from ratekeeper_server.charges import BANNED, FORCE, NO_ROOM, ONCE, TAKE, Outcome
from ratekeeper_server.engine.job import Job
from ratekeeper_server.model import SECOND_US, Algorithm, LimitName
from ratekeeper_server.store.link import StoreError

log = logging.getLogger(__name__)

CROWDED: Final = 0.75  # Redis needs a fifth more for a moment when its tables double.
ROOMY: Final = 0.70  # Below this share of the cap, every limit is open again.
_PART_OF_ROOM: Final = 0.2
_LEAST_PART_OF_CAP: Final = 0.01  # In a full cache of other data, small limits stay open.
_KEY_BYTES: Final = 160
_FASTEST_BYTES_A_SECOND: Final = 40 << 20  # One Redis can make keys no faster.
_POLL_SECONDS: Final = 1.0
_MOST_NAMES: Final = 10_000


class Company(Protocol):
    """What a worker has heard of all the workers that share its Redis."""

    @property
    def worker_count(self) -> int: ...

    @property
    def closed_limits(self) -> Collection[LimitName]: ...


class Room:
    """One worker's view of one Redis server's memory."""

    def __init__(self, company: Company) -> None:
        self.is_watched = True  # Only near the cap do requests pay for counting new keys.
        self.closed = frozenset[LimitName]()
        self.closed_here: dict[LimitName, float] = {}  # Each had made this many keys by then.
        self._company = company
        # Since Redis became crowded, each limit has made this many keys that expire at each time.
        self._made: dict[LimitName, Counter[int]] = defaultdict(Counter)
        self._keys_until_poll = 0.0
        self._is_due = asyncio.Event()

    def note(self, batch: Iterable[Job], outcomes: list[Outcome]) -> None:
        """Count the keys that a call has made, which are those with no more in use than it took."""
        now, results = int(monotonic()), iter(outcomes)
        for job in batch:
            plan, _, costs = job.charges
            for limit, action, cost in zip(plan.limits, plan.actions, costs, strict=True):
                flags, left, _, reset_us, _ = next(results)
                is_new = cost and left == max(limit.size - cost, 0) and action in (TAKE, FORCE)
                if limit.algorithm is Algorithm.receipt:
                    is_new, reset_us = action in (TAKE, ONCE), limit.period_us
                if is_new and limit.period_us and not flags & (BANNED | NO_ROOM):
                    self._count(limit.full_name, now, reset_us // SECOND_US + 1, limit.algorithm)
        if self._keys_until_poll <= 0:
            self._is_due.set()

    def _count(self, name: LimitName, now: int, lifetime: int, algorithm: Algorithm) -> None:
        keys = 2 if algorithm is Algorithm.sliding_log else 1  # A list takes twice the memory.
        self._keys_until_poll -= keys
        if name in self._made or len(self._made) < _MOST_NAMES:
            grain = 1 << (lifetime // 8).bit_length()
            self._made[name][(now + lifetime) // grain * grain + grain] += keys

    async def watch(self, read: Callable[[], Awaitable[tuple[int, int]]]) -> NoReturn:
        """Keep up with the bytes that are in use, and with their cap, which is 0 if unknown."""
        while True:
            with suppress(StoreError):
                self._judge(*await read())
            self._is_due.clear()
            await asyncio.sleep(0.005)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._is_due.wait()

    def _judge(self, used: int, cap: int) -> None:
        share = _KEY_BYTES * self._company.worker_count  # Each key here stands for this many bytes.
        self.is_watched = (
            bool(cap) and used + _FASTEST_BYTES_A_SECOND * _POLL_SECONDS > CROWDED * cap
        )
        self._keys_until_poll = max((cap - used) / 32, cap * _LEAST_PART_OF_CAP / 2) / share
        was_closed = self.closed
        if not cap or used < ROOMY * cap:
            self.closed_here, self.closed = {}, frozenset()
        if not cap or (used < CROWDED * cap and not self.closed):
            self._made.clear()
        else:
            # The keys that a limit has made are no longer part of the room.
            part = _PART_OF_ROOM / (1 - _PART_OF_ROOM) * (cap - used)
            self._close_and_open(max(part, cap * _LEAST_PART_OF_CAP) / share)
        for domain, label in self.closed - was_closed:
            log.error(
                "Redis is at %d%% of its memory, so %s/%s makes no new keys there; "
                "each instance judges that limit's new callers by its share",
                *(100 * used // cap, domain, label),
            )
        for name in was_closed - self.closed:
            log.warning("Redis has room again for new callers of %s/%s", *name)

    def _close_and_open(self, most_keys: float) -> None:
        now = monotonic()
        for name, by_end in list(self._made.items()):
            for end in [end for end in by_end if end < now]:
                del by_end[end]
            keys = by_end.total()
            if keys >= most_keys:
                self.closed_here.setdefault(name, keys)
            elif keys < self.closed_here.get(name, 0) / 2:
                del self.closed_here[name]
            if not keys:
                del self._made[name]
        # An instance that has just started must not add its own part to a flood.
        self.closed = frozenset([*self.closed_here, *self._company.closed_limits])
