"""What the size of the rules costs: for each request, and during a reload."""

import signal
import time
from random import Random

from bench.load import Shape
from bench.rig import Rig, median_of, print_table, resident_mb
from bench.traffic import Traffic, callers
from bench.versus import MANY

_HARD_TO_INDEX = {
    "a shared host": "host: [h7.test, ownN.test], path: /api/v1/organizations/acme/rN/*",
    "a shared pattern": "path: /api/*/organizations/*/rN/*",
    "a shared network": "client_ip: [192.0.2.0/24, 10.M.0/24], path: '*/rN/items'",
}


def _limits(count: int) -> str:
    """Exact paths and patterns, over many hosts."""
    return "domain: bench\nlimits:\n" + "".join(
        f"  - {{name: l{n}, when: {{host: h{n % 100}.test, path: /v1/{n // 100}{'/*' * (n % 2)}}},"
        " per: user, rate: 100/y}\n"
        for n in range(count)
    )


def _hard_to_index(count: int, when: str) -> str:
    """Each limit's `when` has its own number in place of N, and shares the rest with all."""
    limits = (when.replace("N", str(n)).replace("M", f"{n >> 8}.{n & 255}") for n in range(count))
    return "domain: bench\nlimits:\n" + "".join(
        f"  - {{name: l{n}, when: {{{each}}}, per: user, rate: 100/y}}\n"
        for n, each in enumerate(limits)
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
    usual = (b"host", b"h7.test"), (b"path", b"/v1/0/items"), (b"client_ip", b"192.0.2.1")
    in_depth = (b"path", b"/api/v1/organizations/acme/r7/items"), *usual[::2]
    cases = {f"{count:,} limits": (_limits(count), usual) for count in (10, 10_000)}
    cases |= {f"{count:,} networks": (_networks(rig, count), usual) for count in (10, 100_000)}
    for name, when in _HARD_TO_INDEX.items():
        cases |= {
            f"{n:,} limits, {name}": (_hard_to_index(n, when), in_depth) for n in (10, 10_000)
        }
    paced = Shape("paced", 1, 0, rate=1000)
    rows = []
    for name, (rules, entries) in cases.items():
        traffic = Traffic(callers(calls, calls), 1, 100, alongside=entries)
        steady = Traffic(callers(6000, 6000), 1, 100, alongside=entries)
        began = time.perf_counter()
        with rig.ours(rules) as server:
            start_up = time.perf_counter() - began
            cost = median_of([traffic.measure(rig, server, MANY) for _ in range(rounds)])
            loaded_mb = resident_mb(server)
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
                    f"{loaded_mb:.0f} / {resident_mb(server):.0f}",
                ]
            )
    header = [
        "rules",
        "server µs a decision",
        "start, s",
        "p99 / worst ms in a reload",
        "MB, and after",
    ]
    print_table("Large rule files", header, rows)
