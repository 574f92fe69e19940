"""Draws what each algorithm admits, from the real scripts: `python -m bench.plots`."""

import tempfile
import time
from pathlib import Path
from random import Random

import matplotlib.pyplot as plt
from redis import Redis

from bench.rig import print_table
from harness.processes import ROOT
from harness.servers import local_redis
from ratekeeper_server.charges import REFUSED, TAKE, by_column
from ratekeeper_server.model import SECOND_US
from ratekeeper_server.rules.inline import inline_limit
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.script import REPLAY_SOURCE, PlainRequest, Script, outcomes

START_US = 20_000 * 86_400 * SECOND_US


def served(redis: Redis, settings: dict[str, str], arrivals: list[float]) -> list[float]:
    """When each admitted request goes ahead."""
    redis.flushall()
    script, limit = Script(Keys()), inline_limit("plot", settings)
    pipeline = redis.pipeline(transaction=False)
    for at in arrivals:
        request = PlainRequest(by_column([(limit, b"", 1, TAKE)]))
        runs = {START_US + round(at * SECOND_US): [request]}
        pipeline.execute_command(*script.replay_command(runs, time.time_ns() // 1000))
    results = [outcomes(reply)[0] for reply in pipeline.execute()]
    return [
        at + delay_us / SECOND_US
        for at, (flags, _, _, _, delay_us) in zip(arrivals, results, strict=True)
        if not flags & REFUSED
    ]


def busiest(times: list[float], period: float) -> int:
    """The most in any span of this length."""
    first = most = 0
    for last, at in enumerate(times):
        while round(at - times[first], 6) >= period:
            first += 1
        most = max(most, last - first + 1)
    return most


def draw(redis: Redis) -> None:
    random = Random(1)
    spells = (0, 8, 5), (8, 12, 60), (12, 27, 8), (27, 28, 40), (28, 42, 6), (42, 66, 140)
    arrivals = sorted(random.uniform(start, end) for start, end, n in spells for _ in range(n))
    rows = {
        "token_bucket": {},
        "fixed_window": {},
        "sliding_log": {},
        "sliding_window": {},
        "leaky_bucket": {"burst": "10"},
    }
    figure, axes = plt.subplots(len(rows), sharex=True, sharey=True, figsize=(8, 8), layout="tight")
    for plot, (algorithm, more) in zip(axes, rows.items(), strict=True):
        times = served(redis, {"rate": "20/10s", "algorithm": algorithm, **more}, arrivals)
        plot.hist(arrivals, range(73), color="0.85", label="arrived")
        plot.hist(times, range(73), color="tab:blue", label="went ahead")
        name = algorithm + "".join(f", {key} {value}" for key, value in more.items())
        plot.set_title(f"{name}: at most {busiest(times, 10)} in any 10 s", loc="left", size=10)
        plot.set_ylim(0, 42)
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].legend(frameon=False, ncols=2)
    figure.supxlabel("seconds", size=10)
    figure.supylabel("requests in each second, at a limit of 20/10s", size=10)
    figure.savefig(ROOT / "docs/algorithms.png", dpi=100)


def window_error(redis: Redis) -> None:
    rows = []
    for count in 5, 100, 1000:
        for load in 0.8, 3.0:
            # Bursts of up to half the limit, a few seconds long, at random times.
            random, minutes = Random(count), 60_000 // count // 3
            arrivals: list[float] = []
            while len(arrivals) < load * count * minutes:
                start, length = random.uniform(0, minutes * 60), random.uniform(0.1, 5)
                size = random.randint(1, count // 2)
                arrivals += [start + random.uniform(0, length) for _ in range(size)]
            arrivals.sort()
            exact, near = (
                served(redis, {"rate": f"{count}/m", "algorithm": name}, arrivals)
                for name in ("sliding_log", "sliding_window")
            )
            change = f"{len(near) / len(exact) - 1:+.2%}"
            rows.append([f"{count}/m", f"{load:.0%}", change, str(busiest(near, 60))])
    header = ["limit", "offered", "admitted, against sliding_log", "most in any minute"]
    print_table("sliding_window on bursty traffic", header, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, local_redis(Path(folder)) as url:
        client = Redis.from_url(url)
        client.script_load(REPLAY_SOURCE)
        draw(client)
        window_error(client)
