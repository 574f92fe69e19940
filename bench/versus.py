"""ShouldRateLimit beside envoyproxy/ratelimit."""

from contextlib import ExitStack
from pathlib import Path

from bench.load import Shape
from bench.rig import Figures, Rig, Server, median_of, print_table
from bench.traffic import KEYS, Traffic, callers

LIMIT = 50_000  # so that the hot key goes over it
RULES = "domain: bench\ndescriptors:\n" + "".join(
    f"  - {{key: {key.decode()}, rate_limit: {{unit: year, requests_per_unit: {LIMIT}}}}}\n"
    for key in KEYS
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


class _Contest:
    def __init__(self, rig: Rig, ours: Server, peers: list[Server], rounds: int) -> None:
        self._rig, self._ours, self._peers, self._rounds = rig, ours, peers, rounds

    def entrants(self, shape: Shape, calls: int, by: str) -> list[Server]:
        """Ours, and the peer at the tuning that does best. The trials also warm them up."""
        trial = Traffic(callers(calls, calls), 1, LIMIT)
        trial.measure(self._rig, self._ours, shape)
        if not self._peers:
            return [self._ours]
        scores = [getattr(trial.measure(self._rig, peer, shape), by) for peer in self._peers]
        best = scores.index(max(scores) if by == "per_cpu_second" else min(scores))
        print(f"{shape.name}: the peer does best with {TUNINGS[best]}", flush=True)
        return [self._ours, self._peers[best]]

    def figures(self, servers: list[Server], shape: Shape, traffic: Traffic) -> list[Figures]:
        # In turns, so that a noisy moment hits both.
        rounds = [
            [traffic.measure(self._rig, server, shape) for server in servers]
            for _ in range(self._rounds)
        ]
        return [median_of(list(runs)) for runs in zip(*rounds, strict=True)]


def run(rig: Rig, peer: Path | None, calls: int, rounds: int) -> None:
    with ExitStack() as stack:
        ours = stack.enter_context(rig.ours(RULES))
        peers = [stack.enter_context(rig.peer(peer, RULES, each)) for each in TUNINGS if peer]
        contest = _Contest(rig, ours, peers, rounds)
        peak = _throughput(contest, calls, bool(peer))
        _latency(contest, calls, peak, bool(peer))


def _throughput(contest: _Contest, calls: int, with_peer: bool) -> dict[int, float]:
    """Returns the last entrant's peak rate, by the number of descriptors."""
    rows, peak = [], {}
    for shape in MANY, WIDE:
        servers = contest.entrants(shape, calls // 10, "per_cpu_second")
        for distinct, descriptors in (100_000, 1), (100_000, 3), (1, 1), (1, 3):
            traffic = Traffic(callers(calls, distinct), descriptors, LIMIT)
            results = contest.figures(servers, shape, traffic)
            row = [shape.name, f"{min(distinct, calls):,}", str(descriptors)]
            row += [
                f"{each.per_cpu_second:,.0f} ({each.server_us:.1f} + {each.redis_us:.1f} µs)"
                for each in results
            ]
            rows.append(
                row + [f"{results[0].per_cpu_second / results[-1].per_cpu_second:.1f}x"] * with_peer
            )
            if shape is MANY and distinct > 1:
                peak[descriptors] = results[-1].rate
    header = ["connections x calls", "keys", "descriptors", "Ratekeeper"]
    header += ["envoyproxy/ratelimit", "ratio"] * with_peer
    print_table("Decisions per CPU-second (server + Redis CPU for each)", header, rows)
    return peak


def _latency(contest: _Contest, calls: int, peak: dict[int, float], with_peer: bool) -> None:
    rows = []
    for descriptors, rate in peak.items():
        paced = Shape(f"{rate / 2:,.0f} a second", 4, 0, rate / 2)
        for shape, by, count in (paced, "p99_us", calls // 4), (LONE, "median_us", calls // 20):
            servers = contest.entrants(shape, count // 4, by)
            results = contest.figures(
                servers, shape, Traffic(callers(count, count), descriptors, LIMIT)
            )
            cells = [f"{each.median_us:,.0f} / {each.p99_us:,.0f}" for each in results]
            rows.append([shape.name, str(descriptors), *cells])
    header = ["load", "descriptors", "Ratekeeper", *["envoyproxy/ratelimit"] * with_peer]
    print_table("Latency in µs (median / p99)", header, rows)
