"""What 100,000 accounts cost: to import, to hold, to keep up with, and for each decision."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random

import grpc
from redis import Redis

from bench import realistic
from bench.commands import seconds_of
from bench.pairs import added_cells
from bench.realistic import PEER_RULES, POPULATION, Visits, api_key
from bench.rig import Figures, Rig, Server, median_of, print_table, resident_mb
from bench.versus import MANY, tuned_peers
from harness.servers import Service
from ratekeeper.v1 import limiter_pb2
from ratekeeper_server.commands.remote import Remote

CHANGES_A_SECOND = 100
KEY = "header:x-api-key"

# These are the headline rules, but the API's limit is for an organisation, and depends on its plan.
RULES = (
    realistic.RULES.replace(
        'per: "header:X-Api-Key", rate: 2000/y',
        "per: org, rate: 2000/y, cases: [{when: {plan: pro}, rate: 4000/y},"
        " {when: {plan: trial}, rate: 10/y}, {when: {plan: closed}, rate: 5/y}]",
    )
    + 'accounts: {by: "header:X-Api-Key"}\n'
)
_random = Random(0)


def _set_plan(service: Service, caller: int, plan: str) -> None:
    attributes = {KEY: api_key(caller).decode(), "plan": plan}
    Remote(service.admin, "").call("account_set", domain="shop", attributes=attributes)


@contextmanager
def _changing(writer: Service) -> Iterator[None]:
    """Change plans at a steady rate, one by one, as a billing system would."""
    stop = threading.Event()

    def change() -> None:
        due = time.perf_counter()
        while not stop.wait((due := due + 1 / CHANGES_A_SECOND) - time.perf_counter()):
            _set_plan(writer, _random.randrange(1, POPULATION), _random.choice(["free", "pro"]))

    thread = threading.Thread(target=change)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _arrival_seconds(writer: Service, reader: Service, turn: int) -> float:
    """Return how long a change of plan takes to show in another instance's verdicts."""
    plan, count = [("trial", 10), ("closed", 5)][turn % 2]
    request = limiter_pb2.CheckRequest(domain="shop", cost=0)
    request.attributes.add(name=KEY, value=api_key(0))
    request.attributes.add(name="path", value=b"/api/items")
    with grpc.insecure_channel(reader.grpc) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            "/ratekeeper.v1.Limiter/Check"
        )
        time.sleep(_random.random() / 4)  # The change falls anywhere between two polls.
        began = time.perf_counter()
        _set_plan(writer, 0, plan)
        while True:
            decision = limiter_pb2.Decision.FromString(call(request.SerializeToString()))
            if decision.limit.count == count:
                return time.perf_counter() - began
            time.sleep(0.005)


def _counters(rig: Rig) -> list[bytes]:
    return [key for key in rig.redis.scan_iter(count=10_000) if b"}:" not in key]


def _measure(rig: Rig, visits: Visits, server: Server) -> Figures:
    """Measure from empty counters, but with the accounts kept."""
    with Redis.from_url(f"{rig.redis_url}/1") as plain:
        plain.flushdb()
    if counters := _counters(rig):
        rig.redis.unlink(*counters)
    return visits.measure(rig, server, MANY)


def _beside_the_peer(rig: Rig, ours: Server, peer: Path, calls: int, rounds: int) -> list[str]:
    """The peer has no accounts, so it does only the headline job, at its best tuning."""
    with ExitStack() as stack:
        tuned = tuned_peers(rig, stack, peer, PEER_RULES)
        trial = Visits.zipf(calls // 5)
        best = max(tuned, key=lambda each: _measure(rig, trial, each).per_cpu_second)
        runs = [
            [_measure(rig, visits, each) for each in (ours, best)]
            for visits in (Visits.zipf(calls // 10) for _ in range(10 * rounds))
        ]
    own, theirs = (median_of(list(each)) for each in zip(*runs, strict=True))
    ratio = statistics.median(other.total_us / each.total_us for each, other in runs)
    return [
        f"µs a decision, and {best.name}'s",
        f"{own.cost_cell}; {theirs.cost_cell} ({ratio:.2f}x)",
    ]


def run(rig: Rig, peer: Path | None, calls: int, rounds: int) -> None:
    sheet = rig.folder / "accounts.csv"
    lines = (f"{api_key(n).decode()},org-{n},free,{n % 31 + 1}\n" for n in range(POPULATION))
    sheet.write_text(f"{KEY},org,plan,billing_day\n" + "".join(lines))
    rig.redis.flushall()
    rig.keep_data = True
    with rig.ours(RULES) as writer:
        assert writer.service
        admin, before_mb = ("--admin", writer.service.admin), resident_mb(writer)
        commands = [("account", "import", sheet), ("account", "export"), ("usage", "shop", "--csv")]
        rows = [
            [f"`{' '.join(map(str, words[:2]))}`", f"{seconds_of(*words, *admin):.1f} s"]
            for words in commands
        ]
        rows.append(
            ["growth of the worker that did those", f"{resident_mb(writer) - before_mb:.0f} MB"]
        )
        with rig.ours(RULES) as loaded, rig.ours(realistic.RULES, f"{rig.redis_url}/1") as plain:
            assert loaded.service
            rows.append(["growth of a new worker", f"{resident_mb(loaded) - before_mb:.0f} MB"])
            runs = []
            for visits in (Visits.zipf(calls // 10) for _ in range(10 * rounds + 1)):
                runs.append([_measure(rig, visits, each) for each in (plain, loaded)])
                # The writer shares the cores, and so slows even a server that has no accounts.
                with _changing(writer.service):
                    runs[-1] += [_measure(rig, visits, each) for each in (plain, loaded)]
            grown = resident_mb(loaded) - resident_mb(plain)
            rows.append(["the same after the load, against one without", f"{grown:.0f} MB"])
            if peer:
                rows.append(_beside_the_peer(rig, loaded, peer, calls, rounds))
            rig.redis.unlink(*_counters(rig))
            with _changing(writer.service):
                waits = [_arrival_seconds(writer.service, loaded.service, n) for n in range(20)]
            # Emptying the feed makes every worker read all the accounts again.
            rig.redis.xtrim("rk1{18}:account-changes", 0, approximate=False)
            seconds = _arrival_seconds(writer.service, loaded.service, 0)
            grown = resident_mb(loaded) - resident_mb(plain)
            rows.append(
                [
                    "a change that needs a full read, and the growth then",
                    f"{seconds:.1f} s, {grown:.0f} MB",
                ]
            )
    rig.keep_data = False
    arrival = f"{statistics.median(waits):.2f} / {max(waits):.2f} s"
    rows.append(["a change's way to another instance, median / worst", arrival])
    print_table(f"{POPULATION:,} accounts", ["what", "measured"], rows)

    # The first round warms up.
    costs = [[each.total_us for each in column] for column in zip(*runs[1:], strict=True)]
    rows = [
        ["at rest", *added_cells(*costs[:2])],
        [f"{CHANGES_A_SECOND} changes a second", *added_cells(*costs[2:])],
    ]
    header = ["accounts", "without", "with accounts and cases", "added (quartiles)"]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
