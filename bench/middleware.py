"""What each framework adapter adds to a request, beside the libraries that go straight to Redis."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable

import uvloop

from bench import applications
from bench.applications import Call
from bench.rig import Rig, print_table
from ratekeeper import AsyncClient, Client

RULES = f"domain: bench\nlimits: [{{name: each, per: client_ip, rate: {applications.RATE}}}]"
IN_FLIGHT = 32
_addresses = ("10.{}.{}.{}".format(*n.to_bytes(3)) for n in itertools.count())


async def _times(call: Call, count: int) -> list[float]:
    times = []
    for address in itertools.islice(_addresses, count):
        began = time.perf_counter()
        await call(address)
        times.append(time.perf_counter() - began)
    return times


async def _median_us(call: Call, count: int) -> float:
    return statistics.median(await _times(call, count)) * 1e6


async def _rate(call: Call, count: int) -> float:
    began = time.perf_counter()
    await asyncio.gather(*[_times(call, count // IN_FLIGHT) for _ in range(IN_FLIGHT)])
    return count // IN_FLIGHT * IN_FLIGHT / (time.perf_counter() - began)


async def _in_turns(
    measure: Callable[[Call, int], Awaitable[float]], calls: list[Call], count: int, rounds: int
) -> list[list[float]]:
    """Return each round's figures. The turns are short, so that a noisy moment hits all."""
    for call in calls:  # This warms them up.
        await measure(call, 10 * count)
    return [[await measure(call, count) for call in calls] for _ in range(rounds)]


def _cells(pairs: list[tuple[float, float]]) -> list[str]:
    """Return our median and the library's, and the median of the rounds' ratios with quartiles."""
    low, middle, high = statistics.quantiles(ours / theirs for ours, theirs in pairs)
    medians = [f"{statistics.median(each):,.0f}" for each in zip(*pairs, strict=True)]
    return [*medians, f"{middle:.2f}x ({low:.2f} to {high:.2f})"]


async def _tables(address: str, redis_url: str, count: int, rounds: int) -> None:
    blocking = Client(address, domain="bench", timeout=5, on_failure="closed")
    awaited = AsyncClient(address, domain="bench", timeout=5, on_failure="closed")
    fastapi, slowapi = applications.fastapi(), applications.with_slowapi(redis_url)
    middleware, dependency = applications.with_asgi(awaited), applications.with_dependency(awaited)
    flask, flask_limiter = applications.flask(), applications.with_flask_limiter(redis_url)
    bare, bare_aio = applications.with_bare_call(address), applications.with_bare_aio_call(address)
    cases = {
        ("WSGI middleware", "Flask-Limiter"): [
            flask,
            applications.with_wsgi(blocking),
            flask_limiter,
        ],
        ("only a grpcio call", "Flask-Limiter"): [flask, bare, flask_limiter],
        ("ASGI middleware", "slowapi"): [fastapi, middleware, slowapi],
        ("FastAPI dependency", "slowapi"): [fastapi, dependency, slowapi],
        ("only a grpc.aio call", "slowapi"): [fastapi, bare_aio, slowapi],
        ("Django decorator", "django-ratelimit"): applications.django_views(address, redis_url),
    }
    rows = []
    for (name, peer), calls in cases.items():
        runs = await _in_turns(_median_us, calls, count, rounds)
        alone = statistics.median(without for without, _, _ in runs)
        added = [(ours - without, theirs - without) for without, ours, theirs in runs]
        rows.append([name, peer, f"{alone:.0f}", *_cells(added)])
    header = ["adapter", "library", "alone", "Ratekeeper adds", "the library adds", "ratio"]
    print_table("Median time of one request at a time, in µs", header, rows)

    runs = await _in_turns(_rate, [middleware, dependency, slowapi], 10 * count, rounds // 3)
    rows = [
        [name, *_cells([(each[at], each[-1]) for each in runs])]
        for at, name in enumerate(("ASGI middleware", "FastAPI dependency"))
    ]
    header = ["adapter", "Ratekeeper", "slowapi", "ratio"]
    print_table(f"FastAPI's requests a second, with {IN_FLIGHT} in flight", header, rows)


def run(rig: Rig, calls: int, rounds: int) -> None:
    with rig.ours(RULES) as server, rig.redis_beside_the_server():
        uvloop.run(_tables(f"127.0.0.1:{server.port}", rig.redis_url, calls // 1000, 20 * rounds))
