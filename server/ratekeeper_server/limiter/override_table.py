"""Each worker's copy of the overrides, so that a decision needs no round trip for them."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from heapq import heapify, heappop, heappush
from math import inf
from typing import Final, NamedTuple

from ratekeeper_server.charges import TAKE, Charge, Charges, Plan, by_column, one_by_one, plan_of
from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.account_table import AccountTable
from ratekeeper_server.limiter.follower import Follower
from ratekeeper_server.limiter.override_record import (
    Generation,
    Override,
    hasher_for,
    read_override,
)
from ratekeeper_server.limiter.override_terms import Stack, Terms, overridden
from ratekeeper_server.memo import PLANS, Memo
from ratekeeper_server.model import UNITS_US, Limit, join
from ratekeeper_server.notices import notice
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.keys import DIGEST_SIZE
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.records import OVERRIDES, PAGE, RecordStore

RESET: Final = b"reset:"  # This starts the id of a record that has a limit's generation.

_Name = tuple[str, str]  # A name is a domain and a limit's label.


class _Entry(NamedTuple):
    name: _Name
    stack: Stack

    def in_force(self) -> Stack:
        """Return the stack without the terms that have ended."""
        now = time.time()
        # Only a block's end shows in a verdict. Without the others', equal terms share one limit.
        return tuple([(each, end if each.block else inf) for each, end in self.stack if end > now])

    @property
    def until(self) -> float:
        return self.stack[0][1]


@lru_cache(maxsize=4096)
def _entry(domain: str, limit: str, stack: Stack) -> _Entry:
    """Many overrides are alike, and then share one."""
    return _Entry((domain, limit), stack)


class _Table:
    def __init__(self) -> None:
        self.entries: dict[bytes, _Entry] = {}
        self.counts: Counter[_Name] = Counter()
        self.generations: dict[_Name, bytes] = {}
        self.endings: list[tuple[float, bytes]] = []  # This is a heap, with the soonest end first.

    def __len__(self) -> int:
        return len(self.entries)

    def put(self, record_id: bytes, record: bytes | None) -> None:
        try:
            if not record_id.startswith(RESET):
                self._put_override(bytes.fromhex(record_id.decode()), record)
            elif record:
                reset = Generation.model_validate_json(record)
                self.generations[reset.domain, reset.limit] = reset.generation.encode()
        except ValueError:
            notice("an override cannot be read, and has no effect; `override list` shows it")

    def _put_override(self, digest: bytes, record: bytes | None) -> None:
        if old := self.entries.pop(digest, None):
            self.counts[old.name] -= 1
        if record:
            stored = Override.model_validate_json(record)
            stack = tuple((each.terms, each.end) for each in (stored, *stored.then))
            entry = _entry(stored.domain, stored.limit, stack)
            self.entries[digest] = entry
            self.counts[entry.name] += 1
            if entry.until < inf:
                heappush(self.endings, (entry.until, digest))
        if len(self.endings) > 2 * len(self.entries) + 1000:
            self.endings = [(e.until, key) for key, e in self.entries.items() if e.until < inf]
            heapify(self.endings)


def _overridden_charge(charge: Charge, stack: Stack) -> Charge:
    limit, subject, cost, action = charge
    # A block stops new requests. What earlier ones owe is still counted, on the terms beneath it.
    while action != TAKE and stack and stack[0][0].block:
        stack = stack[1:]
    if not stack:
        return charge
    try:
        return overridden(limit, stack), subject, 0 if stack[0][0].exempt else cost, action
    except ValueError:  # The limit has become another kind.
        return charge


class OverrideTable(Follower[_Table]):
    """Applies the overrides and resets to charges, and keeps up with their changes in Redis."""

    def __init__(self, store: Store, engine: Engine, accounts: AccountTable) -> None:
        """The overrides become known only after the accounts, so one flag holds verdicts back."""
        super().__init__(RecordStore(store, OVERRIDES), engine, after=accounts)
        self._keys = store.script.keys
        self._secret = store.script.keys.secret
        self.are_in_use = False  # While the overrides are not, `apply` changes nothing.
        self._watched: set[_Name] = set()  # These limits have overrides.
        self._generations: dict[_Name, bytes] = {}
        self._limits = lru_cache(maxsize=16_384)(self._since_reset)
        self._hashers = lru_cache(maxsize=1024)(self._hashers_for)
        self._plans = Memo[Plan, tuple[Plan, list[tuple[int, blake2b]]]](PLANS)

    def _empty(self) -> _Table:
        return _Table()

    def _since_reset(self, limit: Limit, generation: bytes) -> Limit:
        return replace(limit, counter=limit.counter + join(generation))

    def since_reset(self, limit: Limit) -> Limit:
        """Return the limit with the keys that it has had since it was last reset for everyone."""
        generation = self._table.generations.get((limit.domain, limit.label))
        return self._limits(limit, generation) if generation else limit

    def _prepare(self, plan: Plan) -> tuple[Plan, list[tuple[int, blake2b]]]:
        """Return the plan since any resets, and a hasher for each of its limits with overrides."""
        hashers = [
            (position, hasher_for(limit, self._secret))
            for position, limit in enumerate(plan.limits)
            if (limit.domain, limit.label) in self._watched
        ]
        prepared = plan_of(tuple(map(self.since_reset, plan.limits)), plan.actions), hashers
        return self._plans.keep(plan, prepared, 200 + 600 * len(hashers))

    def apply(self, charges: Charges) -> Charges:
        written, subjects, costs = charges
        plan, hashers = self._plans.get(written) or self._prepare(written)
        changed = None
        for position, hasher in hashers:
            if plan.limits[position].is_hashed:
                entry = self._table.entries.get(subjects[position][DIGEST_SIZE:])
            else:
                hasher = hasher.copy()
                hasher.update(subjects[position])
                entry = self._table.entries.get(hasher.digest())
            if entry and (stack := entry.in_force()):
                changed = changed or one_by_one((plan, subjects, costs))
                changed[position] = _overridden_charge(changed[position], stack)
        return by_column(changed) if changed else (plan, subjects, costs)

    def hashed(self, limit: Limit, subject: bytes) -> bytes:
        """Return a subject without the caller's values, for `by_hash(limit)`.

        The limit must be one that `since_reset` or `apply` has given.
        """
        counter, override = self._hashers(limit)
        counter, override = counter.copy(), override.copy()
        counter.update(subject)
        override.update(subject)
        return counter.digest() + override.digest()

    def _hashers_for(self, limit: Limit) -> tuple[blake2b, blake2b]:
        return self._keys.hasher(limit), hasher_for(limit, self._secret)

    def layers(self, limit: Limit, override: bytes) -> set[bytes]:
        """Return the endings of the keys in which an override's bucket counts, or lately did."""
        entry = self._table.entries.get(override)
        stack = entry.in_force() if entry else ()
        # An override that has gone leaves no record, and its layer would resume with a like one.
        usual = [((Terms(rate=f"1/{unit}"), inf),) for unit in UNITS_US]
        found = {b""}
        for each in *usual, *(stack[height:] for height in range(len(stack))):
            with suppress(ValueError):
                found.add(overridden(limit, each).layer)
        return found

    def _publish(self) -> None:
        table = self._table
        watched = {name for name, count in table.counts.items() if count}
        # Most changes concern one caller, and leave every plan as it was.
        if (watched, table.generations) != (self._watched, self._generations):
            self._watched, self._generations = watched, table.generations.copy()
            self._plans.clear()
        self.are_in_use = bool(watched or table.generations)

    async def _purge(self) -> None:
        """Drop the terms that have ended, unless someone has just changed the record."""
        endings, due = self._table.endings, list[tuple[float, bytes]]()
        while endings and endings[0][0] < time.time() and len(due) < PAGE:
            due.append(heappop(endings))
        if not due:
            return
        ids, changes = [digest.hex().encode() for _, digest in due], []
        try:
            for record_id, record in zip(ids, await self.stored.read(ids), strict=True):
                if record and (old := read_override(record)) and old.end < time.time():
                    left = old.with_rulings([old, *old.then])
                    changes.append((record_id, record, left.record() if left else b""))
            await self.stored.write(changes)
        except StoreError:
            for each in due:
                heappush(endings, each)
            raise
