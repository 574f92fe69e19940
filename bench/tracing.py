"""What traces add to the headline case."""

import time
from contextlib import ExitStack
from random import Random

from bench.pairs import added_cells
from bench.realistic import RULES, Visits
from bench.rig import Rig, Server, cpu_seconds, print_table
from bench.versus import MANY
from harness.collector import collector

_LAST_EXPORT_SECONDS = 5.5  # The SDK sends an unfilled batch after 5 s.
_random = Random(0)


def _parents(count: int, ratio: float) -> list[bytes]:
    """Return a different `traceparent` for each call, of which a ratio are sampled."""
    bits = _random.getrandbits
    return [
        b"00-%032x-%016x-%02x" % (bits(128), bits(64), _random.random() < ratio)
        for _ in range(count)
    ]


class _Meter:
    """Measures one server's rounds. Spans are made and sent late, so the pauses count too."""

    def __init__(self, rig: Rig, server: Server) -> None:
        self._rig, self._server = rig, server
        self._calls = 0
        self._rounds: list[float] = []
        self._loop_seconds, self._others_at_first = self._used()

    def _used(self) -> tuple[float, float]:
        """Return the CPU seconds of the event loop, and of all other threads."""
        pid = self._server.pid
        loop = cpu_seconds(pid, thread=pid)
        return loop, cpu_seconds(pid) - loop

    def take_turn(self, visits: Visits, parents: list[bytes]) -> None:
        redis_us = visits.measure(self._rig, self._server, MANY, parents).redis_us
        before, (self._loop_seconds, _) = self._loop_seconds, self._used()
        self._rounds.append((self._loop_seconds - before) / len(visits.callers) * 1e6 + redis_us)
        self._calls += len(visits.callers)

    def costs_us(self) -> list[float]:
        """Return each round's cost. A median would miss the rare exports, so all share those."""
        exporting = (self._used()[1] - self._others_at_first) / self._calls * 1e6
        return [each + exporting for each in self._rounds]


def _compare(
    rig: Rig, pair: tuple[Server, Server], sampled: float | None, calls: int, rounds: int
) -> list[str]:
    """Return the cells of a row. Rounds are short and paired, since the machine's speed drifts."""
    meters = [_Meter(rig, server) for server in pair]
    for turn in range(rounds):
        visits = Visits.zipf(calls)
        parents = [] if sampled is None else _parents(calls, sampled)
        for meter in meters[:: 1 if turn % 2 else -1]:
            meter.take_turn(visits, parents)
    time.sleep(_LAST_EXPORT_SECONDS)
    return added_cells(*(each.costs_us() for each in meters))


def run(rig: Rig, earlier: str | None, calls: int, rounds: int) -> None:
    with ExitStack() as stack:
        receiver = stack.enter_context(collector())
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
        }
        off = stack.enter_context(rig.ours(RULES))
        on = stack.enter_context(rig.ours(RULES, env=env))
        cases = [
            ("1% sampled", "none", (off, on), None, 40),
            ("1% sampled", "each different", (off, on), 0.01, 40),
            ("all sampled", "each different", (off, on), 1, 4),
        ]
        if earlier:
            old = stack.enter_context(rig.ours(RULES, commit=earlier))
            cases.append((f"off, against {earlier}", "each different", (old, off), 0.01, 40))
        rows = []
        for name, sent, pair, sampled, weight in cases:
            for server in pair:  # This warms them up.
                Visits.zipf(calls // 10).measure(rig, server, MANY)
            before = len(receiver.spans)
            cells = _compare(rig, pair, sampled, calls // 40, rounds * weight)
            rows.append([name, sent, *cells, f"{len(receiver.spans) - before:,}"])
    header = ["traces", "`traceparent`", "without", "with", "added (quartiles)", "spans"]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
