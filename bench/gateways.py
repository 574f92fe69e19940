"""What a check costs through each of the server's ports, and what it adds behind each gateway."""

import json
import re
import select
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from bench.load import Run, drive
from bench.rig import Rig, median_of, print_table
from bench.traffic import Traffic, callers
from bench.versus import WIDE
from harness.gateways import gateway
from harness.processes import find_program
from harness.wire import spop_frame
from ratekeeper.v1.limiter_pb2 import CheckRequest, Decision
from ratekeeper_server.rpc import spop

RULES = """
domain: shop
limits: [{name: api, when: {path: [/api/*, /livez]}, per: "header:x-api-key", rate: 100/y}]
"""
HEADERS = {b"user-agent": b"curl/8.5.0", b"accept": b"*/*", b"accept-encoding": b"gzip"}
# Each takes the check out of an example, and leaves the rest.
WITHOUT_CHECK = {
    "envoy": r"(?s) *- name: \S+ratelimit\n.*?(?= +- name: \S+router)",
    "nginx": r" *(auth_request /_ratekeeper|post_action @release);\n",
    "haproxy": r" *(filter spoe|http-re\w+ send-spoe-group|log ring@).*\n",
}

Entries = tuple[tuple[bytes, bytes], ...]


def exchange(port: int, connections: int, messages: list[bytes], expected: bytes) -> Run:
    """One call at a time on each connection. Every reply is small enough to come whole."""
    run = Run([None] * len(messages))
    waiting: dict[socket.socket, float] = {}
    unsent = iter(messages)
    with ExitStack() as stack:
        ready = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(connections)
        ]
        began = time.perf_counter()
        while len(run.latencies) < len(messages):
            for each, message in zip(ready, unsent, strict=False):
                waiting[each] = time.perf_counter()
                each.sendall(message)
            ready = select.select(list(waiting), [], [], 10)[0]
            if not ready or not all(expected in each.recv(65536) for each in ready):
                raise AssertionError("a reply was wrong or missing")
            run.latencies += [time.perf_counter() - waiting.pop(each) for each in ready]
        run.seconds = time.perf_counter() - began
    return run


def _http(target: bytes, headers: dict[bytes, bytes]) -> bytes:
    lines = b"".join(
        b"%b: %b\r\n" % each for each in {b"host": b"shop.test", **HEADERS, **headers}.items()
    )
    return b"GET %b HTTP/1.1\r\n%b\r\n" % (target, lines)


def _auth_request(key: bytes) -> bytes:
    forwarded = {
        b"for": b"192.0.2.1",
        b"host": b"shop.test",
        b"method": b"GET",
        b"uri": b"/api/items",
    }
    headers = {b"x-forwarded-" + name: value for name, value in forwarded.items()}
    return _http(b"/auth_request/shop", {**headers, b"x-api-key": key})


def _json(key: bytes, entries: Entries) -> bytes:
    listed = [
        {"key": k.decode(), "value": v.decode()} for k, v in ((b"header:x-api-key", key), *entries)
    ]
    body = json.dumps({"domain": "shop", "descriptors": [{"entries": listed}]}).encode()
    return b"POST /json HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def _check_request(key: bytes, entries: Entries) -> bytes:
    request = CheckRequest(domain="shop")
    for name, value in (b"header:x-api-key", key), *entries:
        request.attributes.add(name=name.decode(), value=value.decode())
    return request.SerializeToString()


def _check(port: int, messages: list[bytes]) -> Run:
    run = drive(port, "/ratekeeper.v1.Limiter/Check", WIDE, messages)
    if any(Decision.FromString(each or b"").limit.remaining != 99 for each in run.replies):
        raise AssertionError("a reply was wrong or missing")
    return run


def _notify(key: bytes) -> bytes:
    headers = {b"host": b"shop.test", **HEADERS, b"x-api-key": key, b"": b""}
    arguments = {
        b"domain": spop.typed(b"shop"),
        b"client_ip": b"\x06\xc0\x00\x02\x01",
        b"method": spop.typed(b"GET"),
        b"path": spop.typed(b"/api/items"),
        b"headers": spop.typed(b"".join(spop.text(k) + spop.text(v) for k, v in headers.items())),
    }
    pairs = b"".join(spop.text(name) + value for name, value in arguments.items())
    return spop_frame(3, b"\x05check\x05" + pairs, stream=1)


def _median_us(url: str, messages: list[bytes]) -> float:
    run = exchange(int(url.rpartition(":")[2]), 1, messages, b" 200 OK")
    return statistics.median(run.latencies) * 1e6


def run(rig: Rig, calls: int, rounds: int) -> None:
    keys = [b"user-%d" % caller for caller in callers(calls, calls)]
    entries = (
        (b"path", b"/api/items"),
        (b"method", b"GET"),
        (b"host", b"shop.test"),
        (b"remote_address", b"192.0.2.1"),
    )
    grpc = Traffic(callers(calls, calls), 1, 100, b"shop", entries, first_key=b"header:x-api-key")
    with rig.ours(RULES) as server:
        assert server.service
        http_port, spoe_port = server.service.http_port, server.service.spoe_port
        loads: dict[str, Callable[[], Run]] = {
            "/auth_request": partial(
                exchange, http_port, 64, list(map(_auth_request, keys)), b";r=99;"
            ),
            "/check": partial(
                exchange,
                http_port,
                64,
                [_auth_request(key).replace(b"auth_request", b"check") for key in keys],
                b";r=99;",
            ),
            "/json": partial(
                exchange,
                http_port,
                64,
                [_json(key, entries) for key in keys],
                b'"limitRemaining":99',
            ),
            "our API": partial(_check, server.port, [_check_request(key, entries) for key in keys]),
            "SPOE": partial(exchange, spoe_port, 64, list(map(_notify, keys)), b";r=99;"),
        }
        runs = [
            [
                grpc.measure(rig, server, WIDE),
                *(rig.measure(server, load)[0] for load in loads.values()),
            ]
            for _ in range(rounds)
        ]
        costs = [median_of(list(each)).server_us for each in zip(*runs, strict=True)]
        rows = [
            [name, f"{cost:.1f}", f"{cost / costs[0]:.2f}x"]
            for name, cost in zip(["ShouldRateLimit", *loads], costs, strict=True)
        ]
        print_table(
            "Server CPU at 64 connections x 1 call", ["port", "µs a decision", "ratio"], rows
        )

        rows = []
        # The backend is our own /livez, which answers at once. nginx closes after 1,000 requests.
        ports = {9000: http_port, 8080: http_port, 8081: server.port, 8082: spoe_port}
        requests = [
            _http(b"/livez", {b"x-api-key": key}).replace(b"GET", b"HEAD") for key in keys[:900]
        ]
        for name, check in WITHOUT_CHECK.items():
            if binary := find_program(name):
                with (
                    gateway(binary, rig.folder, ports, partial(re.sub, check, "")) as plain,
                    gateway(binary, rig.folder, ports) as checked,
                ):
                    rig.redis.flushall()
                    pairs = [
                        [_median_us(url, requests) for url in (plain, checked)]
                        for _ in range(3 * rounds)
                    ]
                    if len(rig.redis.keys("*}[^:]*")) != len(requests):
                        raise AssertionError(f"{name} did not have its requests counted")
                without, with_check = map(statistics.median, zip(*pairs, strict=True))
                rows.append(
                    [name, f"{without:.0f}", f"{with_check:.0f}", f"{with_check - without:.0f}"]
                )
        print_table(
            "Median latency through a gateway, in µs",
            ["gateway", "without", "with a check", "added"],
            rows,
        )
