"""Decides a log's requests with the real script, on a Redis that nothing else uses.

Redis's own clock must not end a count, since a replay may run slower than its log. Nor would it
free memory in time, since a replay mostly runs faster. So keys get their expiry in the log's time
plus a century, and a sweep deletes those that the log has passed. Nothing is ever evicted.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Final, NamedTuple

from redis import Redis

from ratekeeper_server.charges import REDEEM, TAKE, Outcome, by_column, one_by_one, plan_of
from ratekeeper_server.model import SECOND_US, UNITS_US, Algorithm, Limit
from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.journal import Row
from ratekeeper_server.store.embedded import find_server, run_server
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import REPLAY_SOURCE, PlainRequest, Script, outcomes

_CENTURY_US: Final = 100 * UNITS_US["year"]
_BATCH_CHARGES: Final = 256
_BATCH_SPAN_US: Final = UNITS_US["hour"]
_BATCHES_BETWEEN_CHECKS: Final = 16
_FIRST_SWEEP_BYTES: Final = 16 << 20
_SWEEP: Final = """
local found, passed_ms = redis.call('SCAN', ARGV[1], 'COUNT', 2000), tonumber(ARGV[2])
for _, key in ipairs(found[2]) do
  if redis.call('PEXPIRETIME', key) < passed_ms then
    redis.call('DEL', key)
  end
end
return tonumber(found[1])
"""


_RECEIPT: Final = Limit(counter=b"", algorithm=Algorithm.receipt, size=1, period_us=SECOND_US)


class Step(NamedTuple):
    """The limit that a row is charged to, and the action of its response, if it has one."""

    limit: Limit
    late_action: int | None = None


@dataclass
class _Batch:
    rows: list[Row] = field(default_factory=list)
    runs: dict[int, list[PlainRequest]] = field(default_factory=dict)  # They are by their time.

    # The outcomes at these places in the reply belong to no row.
    extra: set[int] = field(default_factory=set)

    @property
    def start_us(self) -> int:
        return self.rows[0][0]


@contextmanager
def throwaway_redis() -> Iterator[Redis]:
    with (
        tempfile.TemporaryDirectory(prefix="ratekeeper-replay-") as folder,
        run_server(find_server(), Path(folder)) as url,
        Redis.from_url(url, protocol=2, socket_timeout=None) as client,
    ):
        yield client


class Judge:
    """Sends a journal's rows through the script, each at its own time."""

    def __init__(self, redis: Redis, steps: list[Step], max_delay_us: float, max_bytes: int):
        self._redis, self._steps = redis, steps
        self._max_delay_us, self._max_bytes = max_delay_us, max_bytes
        self._sweep_at = min(_FIRST_SWEEP_BYTES, max_bytes)
        self._script = Script(Keys())
        redis.script_load(REPLAY_SOURCE)

    def decide(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], list[Outcome]]]:
        """Take rows in time order, and yield them with their outcomes in runs of whole requests."""
        connection = self._redis.connection_pool.get_connection()
        sent: _Batch | None = None
        # Redis works on one batch while we sum up the one before and make the one after.
        for number, batch in enumerate(self._batches(rows), 1):
            base_us = batch.rows[-1][0] + _CENTURY_US
            command = self._script.replay_command(batch.runs, base_us)
            reply = connection.read_response() if sent else b""
            if number % _BATCHES_BETWEEN_CHECKS == 0:
                self._bound_memory(batch.start_us)
            connection.send_command(*command)
            if sent:
                yield sent.rows, _own_outcomes(sent, reply)
            sent = batch
        if sent:
            yield sent.rows, _own_outcomes(sent, connection.read_response())

    def _batches(self, rows: Iterable[Row]) -> Iterator[_Batch]:
        batch = _Batch()
        for _, group in groupby(rows, itemgetter(1)):
            own = list(group)
            time_us, _, _, _, duration_us, _, _ = own[0]
            if batch.rows and _is_full(batch, time_us):
                yield batch
                batch = _Batch()
            batch.rows += own
            plan = plan_of(tuple([self._steps[row[5]].limit for row in own]))
            charges = plan, [row[3] for row in own], plan.unit_costs
            request = PlainRequest(charges, duration_us, self._max_delay_us)
            batch.runs.setdefault(time_us, []).append(request)
            if plan.reporting:
                self._add_response(batch, own, request)
        if batch.rows:
            yield batch

    def _add_response(self, batch: _Batch, rows: list[Row], check: PlainRequest) -> None:
        """Let a request's response follow it at once. A receipt voids that if it is refused."""
        late = [
            (self._steps[step].limit, subject, late_cost, action)
            for _, _, _, subject, _, step, late_cost in rows
            if (action := self._steps[step].late_action) is not None
        ]
        if late:
            time_us = rows[0][0]
            check.charges = by_column([*one_by_one(check.charges), (_RECEIPT, b"", 1, TAKE)])
            charges = [(_RECEIPT, b"", 0, REDEEM), *late]
            response = PlainRequest(by_column(charges), taken_us=[time_us] * len(charges))
            batch.runs[time_us].append(response)
            first = len(batch.rows) + len(batch.extra)
            batch.extra.update(range(first, first + 1 + len(charges)))

    def _bound_memory(self, now_us: int) -> None:
        if self._used_bytes() < self._sweep_at:
            return
        cursor, passed_ms = 0, (now_us + _CENTURY_US) // 1000
        while cursor := self._redis.execute_command("EVAL", _SWEEP, 0, cursor, passed_ms):
            pass
        used = self._used_bytes()
        if used > 0.9 * self._max_bytes:
            raise ReplayError(
                f"the counts that are in force at one time need more than {self._max_bytes >> 20}"
                " MiB; raise --max-memory, or replay a shorter log"
            )
        self._sweep_at = min(max(2 * used, _FIRST_SWEEP_BYTES), self._max_bytes)

    def _used_bytes(self) -> int:
        return int(self._redis.info("memory")["used_memory"])


def _own_outcomes(batch: _Batch, reply: bytes) -> list[Outcome]:
    found = outcomes(reply)
    return (
        [each for at, each in enumerate(found) if at not in batch.extra] if batch.extra else found
    )


def _is_full(batch: _Batch, next_us: int) -> bool:
    return (
        len(batch.rows) + len(batch.extra) >= _BATCH_CHARGES
        or next_us - batch.start_us > _BATCH_SPAN_US
    )
