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
) -> list[float]:
    """Return each application's median. They take turns, so that a noisy moment hits all."""
    runs = [[await measure(call, count) for call in calls] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*runs[1:], strict=True)]  # One warms up.


async def _tables(address: str, redis_url: str, count: int, rounds: int) -> None:
    blocking = Client(address, domain="bench", timeout=5, on_failure="closed")
    awaited = AsyncClient(address, domain="bench", timeout=5, on_failure="closed")
    fastapi, slowapi = applications.fastapi(), applications.with_slowapi(redis_url)
    middleware, dependency = applications.with_asgi(awaited), applications.with_dependency(awaited)
    cases = {
        ("WSGI middleware", "Flask-Limiter"): [
            applications.flask(),
            applications.with_wsgi(blocking),
            applications.with_flask_limiter(redis_url),
        ],
        ("ASGI middleware", "slowapi"): [fastapi, middleware, slowapi],
        ("FastAPI dependency", "slowapi"): [fastapi, dependency, slowapi],
        ("Django decorator", "django-ratelimit"): applications.django_views(address, redis_url),
    }
    rows = []
    for (name, peer), calls in cases.items():
        without, ours, theirs = await _in_turns(_median_us, calls, count, rounds)
        added = [f"{ours - without:.0f}", f"{peer}: {theirs - without:.0f}"]
        rows.append(
            [name, f"{without:.0f}", *added, f"{(ours - without) / (theirs - without):.2f}x"]
        )
    header = ["adapter", "the request alone", "Ratekeeper adds", "the library adds", "ratio"]
    print_table("Median time of one request at a time, in µs", header, rows)

    *own, theirs = await _in_turns(_rate, [middleware, dependency, slowapi], 4 * count, rounds)
    rows = [
        [name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}x"]
        for name, ours in zip(("ASGI middleware", "FastAPI dependency"), own, strict=True)
    ]
    header = ["adapter", "Ratekeeper", "slowapi", "ratio"]
    print_table(f"FastAPI's requests a second, with {IN_FLIGHT} in flight", header, rows)


def run(rig: Rig, calls: int, rounds: int) -> None:
    with rig.ours(RULES) as server, rig.redis_beside_the_server():
        uvloop.run(_tables(f"127.0.0.1:{server.port}", rig.redis_url, calls // 200, 3 * rounds))
