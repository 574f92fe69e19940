"""A replay's charges and refusals, in a temporary SQLite file.

SQLite sorts and groups on disk, so memory grows with neither the log nor its callers, and lines
may come in any order. The file has no name, and goes when the process does.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Final

type Row = tuple[int, int, int, bytes, int, int, int]
"""A row is a charge's (time_us, request, rule, subject, duration_us, step, late_cost).

Requests, rules and steps are numbered. The late cost is what the response charges or refunds.
"""

_SCHEMA: Final = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -16000;
CREATE TABLE charges (time, request, lim, subject, duration, step, late_cost);
CREATE TABLE refusals (time, request, lim, subject, duration, step, late_cost);
CREATE TABLE denials (time, address);
CREATE TABLE seconds (second INTEGER PRIMARY KEY, requests, refused);
"""


class Journal:
    """Keeps the rows, and gives them back in the orders that a replay needs."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def add_charges(self, rows: Iterable[Row]) -> None:
        self._db.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def add_refusals(self, rows: Iterable[Row]) -> None:
        self._db.executemany("INSERT INTO refusals VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def add_denials(self, rows: Iterable[tuple[int, str]]) -> None:
        """Add the time and the address of each request that the access list denied."""
        self._db.executemany("INSERT INTO denials VALUES (?, ?)", rows)

    def add_totals(self, rows: Iterable[tuple[int, int, int]]) -> None:
        """Adds to a second's requests, and to those refused."""
        self._db.executemany(
            "INSERT INTO seconds VALUES (?1, ?2, ?3) ON CONFLICT (second)"
            " DO UPDATE SET requests = requests + ?2, refused = refused + ?3",
            rows,
        )

    def in_time_order(self) -> Iterator[Row]:
        return self._db.execute("SELECT * FROM charges ORDER BY time, rowid")

    def by_caller(self) -> Iterator[tuple[int, bytes, int]]:
        """Return the rule, subject and time in microseconds of every charge, sorted by those."""
        return self._db.execute("SELECT lim, subject, time FROM charges ORDER BY 1, 2, 3")

    def refused_callers(self) -> Iterator[tuple[int, bytes, int, int, int]]:
        """Return each refused caller's rule, subject and refusals, and the first and last times.

        They are sorted by rule, and then with the most refused first.
        """
        return self._db.execute(
            "SELECT lim, subject, count(*), min(time), max(time) FROM refusals"
            " GROUP BY 1, 2 ORDER BY 1, 3 DESC, 4, 2"
        )

    def denied_addresses(self) -> Iterator[tuple[str, int, int, int]]:
        """Yield (address, denials, the first's time, the last's), the most denied first."""
        return self._db.execute(
            "SELECT address, count(*), min(time), max(time) FROM denials"
            " GROUP BY 1 ORDER BY 2 DESC, 3, 1"
        )

    def totals(self, step_s: int) -> Iterator[tuple[int, int, int]]:
        """Return each time step's number, its requests, and how many of those were refused."""
        return self._db.execute(
            "SELECT second / ?, sum(requests), sum(refused) FROM seconds GROUP BY 1", [step_s]
        )

    def steps(self, refused: bool, rules: list[int], step_s: int) -> Iterator[tuple[int, int, int]]:
        """Return rows of a rule, a time step's number, and the requests that it met or refused."""
        return self._db.execute(
            f"SELECT lim, time / 1000000 / ?, count(DISTINCT request)"
            f" FROM {'refusals' if refused else 'charges'}"
            f" WHERE lim IN ({', '.join('?' * len(rules))}) GROUP BY 1, 2",
            [step_s, *rules],
        )
