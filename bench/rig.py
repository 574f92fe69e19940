"""The servers under test, and what they use while a load runs."""

import gc
import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from redis import Redis

from bench.load import Run
from harness.processes import child, free_port, is_listening
from harness.releases import release
from harness.servers import Service, ratekeeper


@dataclass
class Server:
    name: str
    pid: int
    port: int
    service: Service | None = None  # if it is ours
    is_exact: bool = True  # If it is, it also gives its counts, in a status for each descriptor.


@dataclass
class Figures:
    server_us: float  # of CPU, for each decision
    redis_us: float
    rate: float  # decisions a second
    median_us: float
    p99_us: float
    longest_us: float

    @property
    def total_us(self) -> float:
        return self.server_us + self.redis_us

    @property
    def per_cpu_second(self) -> float:
        return 1e6 / self.total_us

    @property
    def cost_cell(self) -> str:
        return f"{self.server_us:.1f} + {self.redis_us:.1f}"


def median_of(runs: list[Figures]) -> Figures:
    columns = zip(*(vars(each).values() for each in runs), strict=True)
    return Figures(*map(statistics.median, columns))


def cpu_seconds(pid: int, thread: int | str = "*") -> float:
    # The scheduler's own count, in nanoseconds; `utime` is only sampled.
    tasks = Path(f"/proc/{pid}/task").glob(f"{thread}/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


class Rig:
    """The server has the first core. Redis and the load share the second."""

    def __init__(self, folder: Path, redis_url: str) -> None:
        self.folder = folder
        self.redis_url = redis_url
        self.redis = Redis.from_url(redis_url)
        self.keep_data = False
        self.stores = [self.redis]  # that are emptied and measured
        self.redis_pid: int = self.redis.info()["process_id"]
        cores = sorted(os.sched_getaffinity(0))
        self._server_core, self._other_core = {cores[0]}, {cores[min(1, len(cores) - 1)]}
        os.sched_setaffinity(self.redis_pid, self._other_core)
        os.sched_setaffinity(0, self._other_core)

    @contextmanager
    def _on_server_core(self) -> Iterator[None]:
        os.sched_setaffinity(0, self._server_core)  # a child inherits it
        try:
            yield
        finally:
            os.sched_setaffinity(0, self._other_core)

    @contextmanager
    def redis_beside_the_server(self) -> Iterator[None]:
        """Give the load a core of its own, so that Redis is as far from it as the server is."""
        os.sched_setaffinity(self.redis_pid, self._server_core)
        try:
            yield
        finally:
            os.sched_setaffinity(self.redis_pid, self._other_core)

    def _rule_file(self, rules: str) -> Path:
        path = self.folder / "runtime/ratelimit/config/rules.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(rules)
        return path

    @contextmanager
    def ours(
        self,
        rules: str,
        redis_url: str = "",
        commit: str = "",
        env: Mapping[str, str] | None = None,
    ) -> Iterator[Server]:
        """Start Ratekeeper, as it is now or as it was at a commit."""
        env = {**(release(commit, self.folder) if commit else {}), **(env or {})}
        path = self.folder / f"rules-{free_port()}.yaml"
        path.write_text(rules)
        with ExitStack() as stack:
            with self._on_server_core():
                service = stack.enter_context(
                    ratekeeper(self.folder, path, "--redis", redis_url or self.redis_url, env=env)
                )
            yield Server(
                f"Ratekeeper {commit}".strip(), service.process.pid, service.grpc_port, service
            )

    @contextmanager
    def peer(self, binary: Path, rules: str, tuning: Mapping[str, str]) -> Iterator[Server]:
        """envoyproxy/ratelimit, which listens on every address unless told otherwise."""
        port = free_port()
        env = {
            **dict.fromkeys(("HOST", "GRPC_HOST", "DEBUG_HOST"), "127.0.0.1"),
            "GRPC_PORT": str(port),
            "PORT": str(free_port()),
            "DEBUG_PORT": str(free_port()),
            "RUNTIME_ROOT": str(self._rule_file(rules).parents[2]),
            "RUNTIME_SUBDIRECTORY": "ratelimit",
            "REDIS_SOCKET_TYPE": "tcp",
            "REDIS_URL": self.redis_url.removeprefix("redis://"),
            "USE_STATSD": "false",
            "DISABLE_STATS": "true",
            **tuning,
        }
        with ExitStack() as stack:
            with self._on_server_core():
                running = stack.enter_context(child([binary], self.folder / "peer.log", env))
            running.wait_until(lambda: is_listening(port))
            yield Server("envoyproxy/ratelimit", running.process.pid, port)

    @contextmanager
    def limitador(self, binary: Path, limits: str) -> Iterator[Server]:
        """With its exact Redis storage. It too listens on every address unless told otherwise."""
        port, path = free_port(), self.folder / "limitador.yaml"
        path.write_text(limits)
        places = "--rls-ip", "127.0.0.1", "--rls-port", port, "--http-ip", "127.0.0.1"
        command = [binary, *places, "--http-port", free_port(), path, "redis", self.redis_url]
        with ExitStack() as stack:
            with self._on_server_core():
                running = stack.enter_context(child(command, self.folder / "limitador.log"))
            running.wait_until(lambda: is_listening(port))
            yield Server("Limitador", running.process.pid, port, is_exact=False)

    def measure(self, server: Server, load: Callable[[], Run]) -> tuple[Figures, Run]:
        for store in [] if self.keep_data else self.stores:
            store.flushall()
        pids = [server.pid, *(store.info()["process_id"] for store in self.stores)]
        gc.collect()
        gc.disable()  # its pauses would be taken for the server's
        before = [cpu_seconds(pid) for pid in pids]
        run = load()
        count = len(run.replies)
        used = [
            (cpu_seconds(pid) - was) / count * 1e6 for pid, was in zip(pids, before, strict=True)
        ]
        gc.enable()
        percentiles = statistics.quantiles(run.latencies, n=100)
        latencies = [1e6 * each for each in (percentiles[49], percentiles[98], max(run.latencies))]
        figures = Figures(used[0], sum(used[1:]), count / run.seconds, *latencies)
        return figures, run


def resident_mb(server: Server) -> float:
    return psutil.Process(server.pid).memory_info().rss / 1e6


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    table = [header, *rows]
    widths = [max(len(row[column]) for row in table) for column in range(len(header))]
    table.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for row in table:
        print("|", " | ".join(map(str.ljust, row, widths, strict=True)), "|", flush=True)
