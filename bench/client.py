"""The Python client beside the `limits` library, on the same Redis."""

import asyncio
import itertools
import logging
import statistics
import time
from collections.abc import Awaitable, Callable

import grpc
import limits
import limits.aio.storage
import limits.aio.strategies

from bench.rig import Rig, print_table
from harness.processes import free_port
from ratekeeper import AsyncClient, Client
from ratekeeper.v1.limiter_pb2 import Attribute, CheckRequest, Decision

RULES = """
domain: bench
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 100/d, algorithm: fixed_window}
  - {name: closed, when: {closed: "*"}, per: closed, rate: 1/d}
"""
_users = map("user-{}".format, itertools.count())


def _microseconds(calls: dict[str, Callable[[], object]], count: int) -> dict[str, float]:
    """The median of each, taking turns so that noise hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(count // 100):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(100):
                if not call():
                    raise AssertionError(f"{name} gave a wrong answer")
            times[name].append((time.perf_counter() - began) * 1e4)
    return {name: statistics.median(each) for name, each in times.items()}


async def _rate(check: Callable[[str], Awaitable[object]], count: int) -> float:
    async def task() -> None:
        for _ in range(count // 64):
            if not await check(next(_users)):
                raise AssertionError("a new key was refused")

    began = time.perf_counter()
    await asyncio.gather(*[task() for _ in range(64)])
    return count // 64 * 64 / (time.perf_counter() - began)


async def _rates(address: str, redis_url: str, count: int, rounds: int) -> list[float]:
    ours = AsyncClient(address, domain="bench", timeout=5, on_failure="closed")
    storage = limits.aio.storage.RedisStorage(f"async+{redis_url}", implementation="redispy")
    theirs, item = limits.aio.strategies.FixedWindowRateLimiter(storage), limits.parse("100/day")
    checks = (lambda user: ours.check({"user": user})), (lambda user: theirs.hit(item, user))
    runs = [[await _rate(check, count) for check in checks] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*runs, strict=True)]


def run(rig: Rig, calls: int, rounds: int) -> None:
    logging.getLogger("ratekeeper").disabled = True
    theirs = limits.strategies.FixedWindowRateLimiter(limits.storage.RedisStorage(rig.redis_url))
    item = limits.parse("100/day")
    with rig.ours(RULES) as server:
        address = f"127.0.0.1:{server.port}"
        ours = Client(address, domain="bench", timeout=5, on_failure="closed")
        away = Client(f"127.0.0.1:{free_port()}", domain="bench")
        bare = grpc.insecure_channel(address).unary_unary(
            "/ratekeeper.v1.Limiter/Check", CheckRequest.SerializeToString, Decision.FromString
        )

        def bare_call() -> object:
            attributes = [Attribute(name="user", value=next(_users))]
            return bare(CheckRequest(domain="bench", attributes=attributes), timeout=5).allowed

        ours.check({"closed": "kim"})
        us = _microseconds(
            {
                "hit": lambda: theirs.hit(item, next(_users)),
                "bare": bare_call,
                "check": lambda: ours.check({"user": next(_users)}),
                "cached": lambda: not ours.check({"closed": "kim"}),
                "away": lambda: away.check({"user": next(_users)}).degraded,
            },
            calls // 10,
        )
        ours_rate, their_rate = asyncio.run(_rates(address, rig.redis_url, calls // 2, rounds))

    def row(case: str, name: str, yardstick: str, label: str) -> list[str]:
        return [
            case,
            f"{us[name]:.1f} µs",
            f"{label}: {us[yardstick]:.0f} µs",
            f"{us[name] / us[yardstick]:.2f}",
        ]

    rows = [
        [
            "64 asyncio tasks, distinct keys",
            f"{ours_rate:,.0f}/s",
            f"`limits`: {their_rate:,.0f}/s",
            f"{ours_rate / their_rate:.2f}",
        ],
        row("a cached refusal", "cached", "hit", "`limits` hit"),
        row("an open breaker, distinct keys", "away", "hit", "`limits` hit"),
        row("one blocking call", "check", "bare", "a bare grpcio call"),
    ]
    print_table("The Python client", ["case", "Ratekeeper", "against", "ratio"], rows)
