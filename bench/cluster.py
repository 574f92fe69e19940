"""What a decision costs on three shards, beside one Redis."""

from redis import Redis

from bench.rig import Figures, Rig, median_of, print_table
from bench.traffic import Traffic, callers
from bench.versus import LIMIT, MANY, RULES
from harness.topologies import local_cluster


def run(rig: Rig, calls: int, rounds: int) -> None:
    rows = []
    with (
        local_cluster(rig.folder) as urls,
        rig.ours(RULES) as single,
        rig.ours(RULES, urls[0]) as sharded,
    ):
        layouts = (sharded, [Redis.from_url(url) for url in urls]), (single, [rig.redis])
        for distinct, descriptors in (calls, 1), (calls, 3), (1, 1):
            traffic = Traffic(callers(calls, distinct), descriptors, LIMIT)
            runs: list[list[Figures]] = [[], []]
            for _ in range(rounds):
                for results, (server, rig.stores) in zip(runs, layouts, strict=True):
                    results.append(traffic.measure(rig, server, MANY))
            three, one = map(median_of, runs)
            cells = [each.cost_cell for each in (one, three)]
            ratio = f"{one.per_cpu_second / three.per_cpu_second:.1f}x"
            rows.append([f"{distinct:,}", str(descriptors), *cells, ratio])
    header = ["keys", "descriptors", "one Redis", "three shards", "ratio"]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
