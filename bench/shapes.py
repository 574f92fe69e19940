"""Traffic that is less tidy: skewed, long, wide, mixed and mostly refused."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

from bench.load import drive
from bench.rig import Figures, Rig, Server, median_of, print_table
from bench.traffic import PATH
from bench.versus import MANY, TUNINGS
from ratekeeper.v1.envoy_pb2 import RateLimitRequest, RateLimitResponse

WIDEST = 10
ALGORITHMS = "token_bucket", "sliding_window", "sliding_log", "fixed_window"


@dataclass
class Case:
    name: str
    limit: int = 100
    descriptors: int = 1
    value_bytes: int = 0  # of padding
    is_mixed: bool = False  # in algorithms, which the peer lacks


CASES = [
    Case("skewed keys"),
    Case("mostly refused", limit=2),
    Case("values of 1 KB", value_bytes=1000),
    Case("2 descriptors", descriptors=2),
    Case("5 descriptors", descriptors=5),
    Case("10 descriptors", descriptors=WIDEST),
    Case("4 descriptors, 4 algorithms", descriptors=4, is_mixed=True),
]


def _rules(case: Case) -> str:
    def limit(position: int) -> dict[str, object]:
        if case.is_mixed:
            return {"rate": f"{case.limit}/365d", "algorithm": ALGORITHMS[position % 4]}
        return {"unit": "year", "requests_per_unit": case.limit}

    nodes = [{"key": f"key{n}", "rate_limit": limit(n)} for n in range(WIDEST)]
    return json.dumps({"domain": "bench", "descriptors": nodes})


def _encode(case: Case, caller: int) -> bytes:
    request = RateLimitRequest(domain=b"bench")
    for position in range(case.descriptors):
        value = b"%d" % (caller * 7919**position % 10**12) + b"x" * case.value_bytes
        request.descriptors.add().entries.add(key=b"key%d" % position, value=value)
    return request.SerializeToString()


def _measurer(rig: Rig, case: Case, calls: int) -> Callable[[Server], Figures]:
    # Zipf's law: the nth busiest caller sends 1/n as much as the busiest.
    callers = Random(1).choices(range(calls), [1 / n for n in range(1, calls + 1)], k=calls)
    encoded = {caller: _encode(case, caller) for caller in set(callers)}
    messages = [encoded[caller] for caller in callers]
    due = sum(min(count, case.limit) for count in Counter(callers).values())

    def measure(server: Server) -> Figures:
        figures, run = rig.measure(server, partial(drive, server.port, PATH, MANY, messages))
        codes = Counter(
            RateLimitResponse.FromString(each or b"").overall_code for each in run.replies
        )
        if (codes[RateLimitResponse.OK], codes[RateLimitResponse.OVER_LIMIT]) != (due, calls - due):
            raise AssertionError(f"{server.name} miscounted: {case.name}")
        return figures

    return measure


def run(rig: Rig, peer: Path | None, calls: int, rounds: int) -> None:
    rows = []
    for case in CASES:
        with ExitStack() as stack:
            servers = [stack.enter_context(rig.ours(_rules(case)))]
            if peer and not case.is_mixed:
                servers.append(stack.enter_context(rig.peer(peer, _rules(case), TUNINGS[-1])))
            measure = _measurer(rig, case, calls // 2)
            runs = [list(map(measure, servers)) for _ in range(rounds)]
        ours, *theirs = (median_of(list(each)) for each in zip(*runs, strict=True))
        cells = [each.cost_cell for each in (ours, *theirs)]
        ratio = [f"{ours.per_cpu_second / each.per_cpu_second:.1f}x" for each in theirs]
        rows.append([case.name, *cells, *ratio, "", ""][:4])
    header = ["traffic", "Ratekeeper", "envoyproxy/ratelimit", "ratio"]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
