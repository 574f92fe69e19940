"""Shares the inline limits that this worker has seen, and learns those that any has."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import count
from operator import itemgetter
from typing import Final, NoReturn

from ratekeeper_server.control.inline_limit import InlineLimit
from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.sightings import Sightings
from ratekeeper_server.rules.inline import Use
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.inline_uses import InlineUseStore
from ratekeeper_server.store.link import StoreError

_WRITE_SECONDS: Final = 0.5
_WRITES_TO_RENEWAL: Final = 20  # Noting the uses again also restores what Redis has lost.
_MOST_IN_A_WRITE: Final = 200
_RECORDS_IN_A_TURN: Final = 50  # After this many, waiting decisions come first.
_MOST_TERMS: Final = 8
_OLD_TERMS_SECONDS: Final = 3600


class InlineRegistry:
    """No decision needs the registry, so it is read only when an operator asks."""

    def __init__(self, store: Store, engine: Engine, sightings: Sightings) -> None:
        self._stored, self._engine, self._sightings = InlineUseStore(store), engine, sightings
        self._writing = asyncio.Lock()
        self.domains: dict[str, list[InlineLimit]] = {}
        self.failure: str | None = None  # If the last read failed, `domains` is from before it.

    async def run(self) -> NoReturn:
        writes = count(1)
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            with suppress(StoreError):  # The engine reports an outage, and the sightings wait.
                await self._write()
            if not next(writes) % _WRITES_TO_RENEWAL:
                self._sightings.forget()

    async def _write(self) -> None:
        async with self._writing:
            firsts, repeats = self._sightings.peek(_MOST_IN_A_WRITE)
            if firsts or repeats:
                await self._stored.write([*map(Use.record, firsts)], [*map(Use.record, repeats)])
                self._sightings.drop(len(firsts), len(repeats))

    async def refresh(self) -> None:
        """Catch up if that can be done, since the rules' keys may be on another shard."""
        if self._engine.is_down:
            self.failure = "the list of inline limits cannot be read while Redis is away"
            return
        with suppress(StoreError):  # A full Redis refuses writes, but can still be read.
            await self._write()
        try:
            records = await self._stored.read()
        except StoreError as error:
            self.failure = str(error)
        else:
            self.domains, self.failure = await _by_domain(records), None


@lru_cache(maxsize=4096)
def _read(record: bytes) -> Use | None:
    """Return a stored use, or None if it has settings that only a newer instance knows."""
    try:
        return Use.read(record)
    except ValueError:
        return None


async def _by_domain(records: list[tuple[bytes, float, bool]]) -> dict[str, list[InlineLimit]]:
    found: dict[object, InlineLimit] = {}
    for position, (record, seen, repeats) in enumerate(sorted(records, key=itemgetter(1))[::-1]):
        if not position % _RECORDS_IN_A_TURN:
            await asyncio.sleep(0)
        if use := _read(record):
            limit, names, form = use
            per = tuple(name for name in names if name not in dict(limit.site))
            known = found.setdefault((limit.source, limit.site, per), InlineLimit(limit, per, seen))
            known.is_repeated |= repeats
            known.forms.setdefault(form.partition("/")[0], form)
    domains = defaultdict(list)
    for each in _with_current_terms(list(found.values())):
        domains[each.limit.domain].append(each)
    return dict(domains)


def _with_current_terms(latest_first: list[InlineLimit]) -> list[InlineLimit]:
    """Leave out the terms that a limit no longer has. It may have several, as one for each plan."""
    alike: dict[object, list[InlineLimit]] = defaultdict(list)
    for each in latest_first:
        terms = alike[each.limit.counter, each.limit.algorithm, each.limit.site, each.per]
        if not terms or each.last_used > terms[0].last_used - _OLD_TERMS_SECONDS:
            terms.append(each)
    return [
        each
        for terms in alike.values()
        for each in sorted(terms, key=lambda each: not each.is_repeated)[:_MOST_TERMS]
    ]
