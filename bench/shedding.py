"""Simulates a worker behind the real Shedder. `python -m bench.shedding` draws it."""

import heapq
import random
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from harness.processes import ROOT
from ratekeeper import Priority, Shedder

THREADS = 16
SECONDS_EACH = 0.1  # on average
PATIENCE = 2.0  # callers leave a longer queue
MIX = {Priority.TEST: 10, Priority.READ: 55, Priority.WRITE: 25, Priority.CRITICAL: 10}


@dataclass
class Second:
    load: float  # offered, as a share of capacity
    utilisation: float
    drop_chances: list[float]
    served: Counter[Priority]


def simulate(load_at: Callable[[float], float], seconds: int, seed: int = 0) -> list[Second]:
    random.seed(seed)
    now = 0.0
    shedder = Shedder(THREADS, clock=lambda: now)
    queue: deque[tuple[float, Priority]] = deque()
    running: list[tuple[float, int, ExitStack]] = []
    history: list[Second] = []
    served: Counter[Priority] = Counter()
    arrives = 0.0
    while len(history) < seconds:
        if running and running[0][0] < arrives:
            now, _, work = heapq.heappop(running)
            work.close()
        else:
            now = arrives
            queue.append((now, random.choices(list(MIX), list(MIX.values()))[0]))
            arrives += random.expovariate(load_at(now) * THREADS / SECONDS_EACH)
        while queue and len(running) < THREADS:
            since, priority = queue.popleft()
            if now - since < PATIENCE and shedder.admits(priority):
                served[priority] += 1
                work = ExitStack()
                work.enter_context(shedder.working())
                heapq.heappush(
                    running, (now + random.expovariate(1 / SECONDS_EACH), id(work), work)
                )
        if now >= len(history) + 1:
            chances = [shedder.drop_chance(priority) for priority in Priority]
            history.append(Second(load_at(now), shedder.utilisation, chances, served))
            served = Counter()
    return history


def surge(at: float) -> float:
    """Half load, a spike of 20 s, then one and a half times the capacity for eight minutes."""
    return 1.5 if 30 <= at < 50 or 180 <= at < 660 else 0.5


def draw() -> None:
    import matplotlib.pyplot as plt

    history = simulate(surge, 1200)
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="tight")
    top.axhspan(70, 80, color="0.9", label="where shedding holds")
    top.plot([100 * each.load for each in history], color="0.3", label="offered load")
    top.plot([100 * each.utilisation for each in history], linewidth=0.7, label="utilisation")
    for priority in Priority:
        bottom.plot(
            [100 * each.drop_chances[priority] for each in history], label=priority.name.lower()
        )
    for plot, label in (top, "% of capacity"), (bottom, "% dropped"):
        plot.set_ylabel(label)
        plot.legend(frameon=False, loc="upper right")
        plot.spines[["top", "right"]].set_visible(False)
    bottom.set_xlabel("seconds")
    figure.savefig(ROOT / "docs/shedding.png", dpi=100)


if __name__ == "__main__":
    draw()
