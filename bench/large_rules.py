"""What the size of the rules costs: for each request, and during a reload."""

import signal
import time
from random import Random

from bench.load import Shape
from bench.rig import Rig, median_of, print_table, resident_mb
from bench.traffic import Traffic, callers
from bench.versus import MANY


def _limits(count: int) -> str:
    """Exact paths and patterns, over many hosts."""
    return "domain: bench\nlimits:\n" + "".join(
        f"  - {{name: l{n}, when: {{host: h{n % 100}.test, path: /v1/{n // 100}{'/*' * (n % 2)}}},"
        " per: user, rate: 100/y}\n"
        for n in range(count)
    )


def _networks(rig: Rig, count: int) -> str:
    random = Random(0)
    path = rig.folder / f"networks-{count}.txt"
    path.write_text(
        "".join(
            f"{random.randint(1, 190)}.{random.randrange(256)}.{random.randrange(256)}.0"
            f"/{random.randint(20, 32)}\n"
            for _ in range(count)
        )
    )
    return f"{_limits(10)}access: [{{deny: {{file: {path.name}}}}}]\n"


def run(rig: Rig, calls: int, rounds: int) -> None:
    entries = (b"host", b"h7.test"), (b"path", b"/v1/0/items"), (b"client_ip", b"192.0.2.1")
    traffic = Traffic(callers(calls, calls), 1, 100, alongside=entries)
    steady = Traffic(callers(4000, 4000), 1, 100, alongside=entries)
    paced = Shape("paced", 1, 0, rate=1000)
    rows = []
    for name, rules in {
        "10 limits": _limits(10),
        "10,000 limits": _limits(10_000),
        "10 networks": _networks(rig, 10),
        "100,000 networks": _networks(rig, 100_000),
    }.items():
        began = time.perf_counter()
        with rig.ours(rules) as server:
            start_up = time.perf_counter() - began
            cost = median_of([traffic.measure(rig, server, MANY) for _ in range(rounds)])
            assert server.service
            server.service.process.send_signal(signal.SIGHUP)
            during = steady.measure(rig, server, paced)
            if server.service.log.count("loaded rules") != 2:
                raise AssertionError("the reload outlasted the calls")
            latency = f"{during.p99_us / 1000:.1f} / {during.longest_us / 1000:.1f}"
            rows.append(
                [
                    name,
                    f"{cost.server_us:.1f}",
                    f"{start_up:.1f}",
                    latency,
                    f"{resident_mb(server):.0f}",
                ]
            )
    header = ["rules", "server µs a decision", "start, s", "p99 / worst ms in a reload", "MB"]
    print_table("Large rule files", header, rows)
