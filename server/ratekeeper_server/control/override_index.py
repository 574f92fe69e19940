"""The overrides in order, for searching. Redis keeps them only by id."""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Final

from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.follower import Follower
from ratekeeper_server.limiter.override_record import Ruling, read_override
from ratekeeper_server.limiter.override_table import RESET
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.records import OVERRIDES, RecordStore

_LINES_IN_A_TURN: Final = 2000  # After this many, waiting decisions come first.


def terms_of(ruling: Ruling) -> str:
    """Return a ruling's terms in words, such as `rate 50/m, burst 10`."""
    terms = ruling.terms._asdict().items()
    given = [(key, value) for key, value in terms if value is not None and value is not False]
    return ", ".join(key if value is True else f"{key} {value}" for key, value in given)


class _Lines:
    """Has one line in lower case for each override. A line ends with its id."""

    def __init__(self) -> None:
        self.in_order: list[str] = []
        self._by_id: dict[bytes, str] = {}

    def __len__(self) -> int:
        return len(self.in_order)

    def put(self, record_id: bytes, record: bytes | None) -> None:
        if old := self._by_id.pop(record_id, None):
            del self.in_order[bisect_left(self.in_order, old)]
        if record and not record_id.startswith(RESET):
            words = []
            if each := read_override(record):
                words = [f"{each.domain}/{each.limit}", each.caller]
                words += [f"{terms_of(ruling)} {ruling.note}" for ruling in (each, *each.then)]
            line = "\n".join(words).lower() + "\n" + record_id.decode("latin-1")
            self._by_id[record_id] = line
            insort(self.in_order, line)


class OverrideIndex(Follower[_Lines]):
    """Is read only when an operator first searches, and then catches up at each search."""

    def __init__(self, store: Store, engine: Engine) -> None:
        super().__init__(RecordStore(store, OVERRIDES), engine)

    def _empty(self) -> _Lines:
        return _Lines()

    async def search(self, words: Sequence[Sequence[str]]) -> list[str]:
        """Return the lines that have some spelling of each word, in order. Raises StoreError."""
        await self.sync()
        lines = self._table.in_order.copy()
        for spellings in words:
            lowered, found = [each.lower() for each in spellings], []
            for at in range(0, len(lines), _LINES_IN_A_TURN):
                await asyncio.sleep(0)
                some = lines[at : at + _LINES_IN_A_TURN]
                found += sorted({line for word in lowered for line in some if word in line})
            lines = found
        return lines

    async def records(self, lines: Sequence[str]) -> dict[bytes, bytes]:
        """Return the records of some lines by id, but for any that has just gone."""
        ids = [line.rpartition("\n")[2].encode("latin-1") for line in lines]
        records = zip(ids, await self.stored.read(ids), strict=True)
        return {record_id: record for record_id, record in records if record}
