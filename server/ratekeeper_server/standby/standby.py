"""One worker's use of its instance's standby."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Final, NoReturn, Protocol

from ratekeeper_server.charges import (
    CLEAR,
    FORCE,
    ONCE,
    REFUND,
    UNDO,
    Charge,
    Outcome,
    by_column,
    one_by_one,
)
from ratekeeper_server.engine import Engine, Job
from ratekeeper_server.model import Algorithm, Limit, LimitName
from ratekeeper_server.standby.judgement import Judgement
from ratekeeper_server.standby.ledger import Ledger
from ratekeeper_server.standby.refusals import Refusals
from ratekeeper_server.standby.shares import share_of, unsent_of
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.keys import digest_in
from ratekeeper_server.store.link import StoreError

log = logging.getLogger(__name__)

TURN_SECONDS: Final = 0.05  # Each turn sends a few amounts, which bounds the pace.
_IDLE_SECONDS: Final = 0.25
_OVER_AFTER_SECONDS: Final = (
    5.0  # An outage is over when the standby has judged nothing for so long.
)
_ADJUSTMENTS: Final = FORCE, REFUND, UNDO, CLEAR
_RELEASES_ANY: Final = Limit(counter=b"", algorithm=Algorithm.semaphore, size=0, on_standby=True)


class Company(Protocol):
    """What a worker has heard of the instances that share its Redis."""

    can_publish: bool

    @property
    def instance_count(self) -> int: ...


class Standby:
    """The engine's fallback. It grants this instance's share of each limit."""

    def __init__(self, store: Store, company: Company, has_other_workers: bool) -> None:
        self._store, self._script, self._company = store, store.script, company
        self._engine = Engine(store, name="the standby")
        self._refusals = Refusals(store.script, self._engine, has_other_workers)
        self._ledger = Ledger(store.script.keys, self._engine)
        self._used_at = -inf
        self.note_refusal = self._refusals.note

    @property
    def is_up(self) -> bool:
        return self._engine.is_ready and not self._engine.is_down

    @property
    def backlog(self) -> int:
        return self._engine.backlog

    @property
    def unsent_buckets(self) -> int:
        """The buckets in which this worker has admitted something that Redis still lacks."""
        return len(self._ledger)

    def judge(
        self,
        job: Job,
        positions: Sequence[int],
        is_outage: bool,
        done: Callable[[Sequence[Outcome] | None], None],
    ) -> None:
        plan, subjects, _ = job.charges
        if is_outage:
            self._used_at = monotonic()
            self._refusals.copy([(plan.limits[at], subjects[at]) for at in positions])
        digests, ledger = self._script.digests(job.charges), self._ledger if is_outage else None
        judgement = Judgement(job, {at: digests[at] for at in positions}, ledger, done)
        self._engine.submit(judgement.standby_job(self._company.instance_count))

    def adjust(self, job: Job, positions: Sequence[int], is_unsent: bool = False) -> None:
        instances, digests = self._company.instance_count, self._script.digests(job.charges)
        forms = (share_of, unsent_of) if is_unsent else (share_of,)
        listed = one_by_one(job.charges)
        charges: list[Charge] = []
        times: list[int] = []
        for at in positions:
            limit, _, cost, action = listed[at]
            if action in _ADJUSTMENTS and not limit.on_standby:
                charges += [(form(limit, instances), digests[at], cost, action) for form in forms]
                times += [job.taken_us[at] if job.taken_us else 0] * len(forms)
        if charges:
            once = listed[:1] if listed[0][3] == ONCE else []  # A client repeats a failed report.
            local = Job(by_column(once + charges))
            local.taken_us = [0] * len(once) + times
            self._engine.submit(local)

    def on_leases(self, job: Job) -> None:
        job.charges = by_column((_RELEASES_ANY, *each[1:]) for each in one_by_one(job.charges))
        self._engine.submit(job)

    async def forget(self, name: LimitName, key: bytes) -> None:
        """Clear what an operator has reset. A share has the same key as its bucket."""
        self._refusals.forget(name, digest_in(key))
        with suppress(StoreError):
            await self._store.call(0, "UNLINK", key)

    async def run(self, shared: Engine) -> NoReturn:
        """Keep the connection, and do the work that starts and ends an outage."""
        connection = asyncio.create_task(self._engine.run())
        try:
            while True:
                self._refusals.start_turn()
                if shared.is_down or not self._company.can_publish:
                    self._used_at = monotonic()
                    self._refusals.copy_some()
                elif monotonic() > self._used_at + _OVER_AFTER_SECONDS:
                    self._refusals.withdraw_some()
                await self._ledger.send_some(shared, self._company.instance_count)
                is_busy = self._ledger or monotonic() < self._used_at + 3 * _OVER_AFTER_SECONDS
                await asyncio.sleep(TURN_SECONDS if is_busy else _IDLE_SECONDS)
        finally:
            connection.cancel()
            await self._store.close()

    async def drain(self, shared: Engine, grace: float) -> None:
        """Give `run` time to send what is unsent, unless Redis is away."""
        give_up_at = monotonic() + grace
        while self._ledger and not shared.is_down and monotonic() < give_up_at:
            await asyncio.sleep(TURN_SECONDS)
        if self._ledger:
            log.warning("what %d buckets admitted without Redis is lost", len(self._ledger))
