"""ShouldRateLimit beside envoyproxy/ratelimit and Limitador."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from bench.load import Shape
from bench.rig import Figures, Rig, Server, median_of, print_table
from bench.traffic import KEYS, Traffic, callers

LIMIT = 50_000  # so that the hot key goes over it
HAMMERED_LIMIT = 100
RULES = "domain: bench\ndescriptors:\n" + "".join(
    f"  - {{key: {key.decode()}, rate_limit: {{unit: year, requests_per_unit: {LIMIT}}}}}\n"
    for key in KEYS
)


def limitador_limit(namespace: str, count: int, *variables: str) -> dict[str, object]:
    """Return a limit of so many a year, as Limitador's file has it."""
    terms = {"max_value": count, "seconds": 365 * 86_400, "variables": variables}
    return {"namespace": namespace, "conditions": [], **terms}


LIMITADOR_RULES = json.dumps(
    [
        limitador_limit(f"bench-{count}", LIMIT, f"descriptors[{position}]['{key.decode()}']")
        for count in (1, 3)
        for position, key in enumerate(KEYS[:count])
    ]
)
MANY = Shape("4 x 64", 4, 64)
WIDE = Shape("64 x 1", 64, 1)
LONE = Shape("1 x 1", 1, 1)

# The peer is tried with each, and keeps its best for each shape.
TUNINGS = [
    {"GOGC": "400", **redis}
    for redis in (
        {},
        {"REDIS_POOL_SIZE": "1"},
        {"REDIS_POOL_SIZE": "2"},
        {"REDIS_POOL_SIZE": "1", "REDIS_PIPELINE_WINDOW": "150us"},
        {"REDIS_POOL_SIZE": "4", "REDIS_PIPELINE_WINDOW": "150us"},
        {"REDIS_POOL_SIZE": "1", "REDIS_PIPELINE_WINDOW": "1ms"},
    )
]


def tuned_peers(rig: Rig, stack: ExitStack, peer: Path | None, rules: str) -> list[Server]:
    """Start envoyproxy/ratelimit once with each tuning, if its binary is given."""
    return [stack.enter_context(rig.peer(peer, rules, each)) for each in TUNINGS if peer]


def _traffic(calls: int, distinct: int, descriptors: int, limit: int) -> Traffic:
    return Traffic(callers(calls, distinct), descriptors, limit)


class _Contest:
    def __init__(
        self, rig: Rig, ours: Server, tuned: list[Server], others: list[Server], rounds: int
    ) -> None:
        self._rig, self._ours, self._tuned, self._others = rig, ours, tuned, others
        self._rounds = rounds
        self.excess = 0  # Limitador has admitted this many calls past a limit.
        self.names = [each.name for each in (ours, *tuned[:1], *others)]

    def entrants(self, shape: Shape, calls: int, by: str) -> list[Server]:
        """With envoyproxy/ratelimit at the tuning that does best. The trials also warm them up."""
        trial = Traffic(callers(calls, calls), 1, LIMIT)
        for server in self._ours, *self._others:
            trial.measure(self._rig, server, shape)
        if not self._tuned:
            return [self._ours, *self._others]
        scores = [getattr(trial.measure(self._rig, peer, shape), by) for peer in self._tuned]
        best = scores.index(max(scores) if by == "per_cpu_second" else min(scores))
        print(f"{shape.name}: envoyproxy/ratelimit does best with {TUNINGS[best]}", flush=True)
        return [self._ours, self._tuned[best], *self._others]

    def figures(
        self, servers: list[Server], shape: Shape, make: Callable[[], Traffic]
    ) -> list[Figures]:
        """Each round has new callers, or our caches would know them all."""
        rounds = []
        for traffic in (make() for _ in range(self._rounds)):
            # The servers take turns, so that a noisy moment hits all.
            rounds.append([traffic.measure(self._rig, server, shape) for server in servers])
            self.excess = max(self.excess, traffic.excess)
        return [median_of(list(runs)) for runs in zip(*rounds, strict=True)]


def run(
    rig: Rig, peer: Path | None, limitador: Path | None, calls: int, rounds: int, plot: Path | None
) -> None:
    with ExitStack() as stack:
        ours = stack.enter_context(rig.ours(RULES))
        tuned = tuned_peers(rig, stack, peer, RULES)
        others = (
            [stack.enter_context(rig.limitador(limitador, LIMITADOR_RULES))] if limitador else []
        )
        contest = _Contest(rig, ours, tuned, others, rounds)
        results = _throughput(contest, calls)
        # Of envoyproxy/ratelimit, if it is there.
        peaks = {count: results[MANY.name, calls, count][bool(peer)].rate for count in (1, 3)}
        _latency(contest, calls, peaks)
    if peer:
        _hammered(rig, peer, calls, rounds)
    if plot:
        from bench.versus_plot import draw

        draw(contest.names, results, plot)


def _throughput(contest: _Contest, calls: int) -> dict[tuple[str, int, int], list[Figures]]:
    rows, results = [], {}
    for shape in MANY, WIDE:
        servers = contest.entrants(shape, calls // 10, "per_cpu_second")
        for distinct, descriptors in (calls, 1), (calls, 3), (1, 1), (1, 3):
            traffic = partial(_traffic, calls, distinct, descriptors, LIMIT)
            figures = contest.figures(servers, shape, traffic)
            results[shape.name, distinct, descriptors] = figures
            cells = [each.cost_cell for each in figures]
            cells[0] += f" ({figures[0].per_cpu_second:,.0f} a second)"
            for position, each in enumerate(figures[1:], 1):
                cells[position] += f" ({figures[0].per_cpu_second / each.per_cpu_second:.1f}x)"
            rows.append([shape.name, f"{distinct:,}", str(descriptors), *cells])
    header = ["connections x calls", "keys", "descriptors", *contest.names]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
    if contest.excess:
        print(f"\nLimitador admitted up to {contest.excess} calls past the hot key's limit.")
    return results


def _latency(contest: _Contest, calls: int, peaks: dict[int, float]) -> None:
    rows = []
    for descriptors, rate in peaks.items():
        paced = Shape(f"{rate / 2:,.0f} a second", 4, 0, rate / 2)
        for shape, by, count in (paced, "p99_us", calls // 4), (LONE, "median_us", calls // 20):
            servers = contest.entrants(shape, count // 4, by)
            traffic = partial(_traffic, count, count, descriptors, LIMIT)
            results = contest.figures(servers, shape, traffic)
            cells = [f"{each.median_us:,.0f} / {each.p99_us:,.0f}" for each in results]
            rows.append([shape.name, str(descriptors), *cells])
    print_table("Latency in µs (median / p99)", ["load", "descriptors", *contest.names], rows)


def _hammered(rig: Rig, peer: Path, calls: int, rounds: int) -> None:
    rules = RULES.replace(str(LIMIT), str(HAMMERED_LIMIT))
    with rig.ours(rules) as ours, rig.peer(peer, rules, {}) as theirs:
        contest = _Contest(rig, ours, [theirs], [], rounds)
        traffic = partial(_traffic, calls, 1, 1, HAMMERED_LIMIT)
        rows = []
        for shape in MANY, WIDE:
            first, second = (
                each.redis_us for each in contest.figures([ours, theirs], shape, traffic)
            )
            rows.append([shape.name, f"{first:.2f}", f"{second:.2f}", f"{first / second:.2f}"])
    header = ["connections x calls", "Ratekeeper", "envoyproxy/ratelimit's defaults", "share"]
    print_table("Redis CPU for one key that is over its limit, in µs", header, rows)
