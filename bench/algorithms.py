"""What each algorithm costs, in a rule file with `limits`."""

from bench.rig import Rig, median_of, print_table
from bench.traffic import Traffic, callers
from bench.versus import MANY

LIMIT = 100
SETTINGS = {
    "fixed_window": f"rate: {LIMIT}/365d, algorithm: fixed_window",
    "fixed_window, calendar": f"rate: {LIMIT}/year, algorithm: fixed_window, timezone: Asia/Tokyo",
    "token_bucket": f"rate: {LIMIT}/y",
    "token_bucket, block_for": f"rate: {LIMIT}/y, block_for: 1h",
    "sliding_window": f"rate: {LIMIT}/y, algorithm: sliding_window",
    "sliding_log": f"rate: {LIMIT}/y, algorithm: sliding_log",
    "leaky_bucket": f"rate: 1/y, algorithm: leaky_bucket, burst: {LIMIT - 1}",
    "semaphore": f"concurrency: {LIMIT}",
}
RULES = "\n---\n".join(
    f"domain: {name}\nlimits: [{{name: users, per: user, {settings}}}]"
    for name, settings in SETTINGS.items()
)


def run(rig: Rig, calls: int, rounds: int) -> None:
    rows = [[name] for name in SETTINGS]
    with rig.ours(RULES) as server:
        for order in callers(calls, calls), callers(calls, calls // 50):
            traffic = [Traffic(order, 1, LIMIT, name.encode()) for name in SETTINGS]
            for each in traffic:
                # A second call would have to wait a year for its turn, and is refused.
                each.most_admitted = 1 if each.domain == b"leaky_bucket" else LIMIT
            runs = [[each.measure(rig, server, MANY) for each in traffic] for _ in range(rounds)]
            results = [median_of(list(each)) for each in zip(*runs, strict=True)]
            for row, cost in zip(rows, results, strict=True):
                ratio = cost.server_us / results[0].server_us
                row += f"{cost.server_us:.1f} ({ratio:.2f}x)", f"{cost.redis_us:.1f}"
    header = ["algorithm", "new keys: server", "Redis", "50 calls a key: server", "Redis"]
    print_table("CPU for each decision, in µs", header, rows)
