"""Redis and Ratekeeper."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from redis import Redis

from harness.processes import Child, child, free_port, is_listening, wait_until
from ratekeeper_server.store.embedded import find_server, run_server

RATEKEEPER = Path(sys.executable).with_name("ratekeeper")


@contextmanager
def local_redis(folder: Path, *options: str, port: int = 0) -> Iterator[str]:
    """A Redis that stores nothing on disk. Gives its URL."""
    port = port or free_port()
    folder.mkdir(parents=True, exist_ok=True)
    with run_server(find_server(), folder, ["--bind", "127.0.0.1", "--port", str(port), *options]):
        yield f"redis://127.0.0.1:{port}"


@dataclass
class Service(Child):
    grpc_port: int
    http_port: int
    spoe_port: int

    @property
    def grpc(self) -> str:
        return f"127.0.0.1:{self.grpc_port}"

    @property
    def http(self) -> str:
        return f"http://127.0.0.1:{self.http_port}"


@contextmanager
def ratekeeper(
    folder: Path,
    *arguments: object,
    env: Mapping[str, str] | None = None,
    ready: bool = True,
    grpc_port: int = 0,
) -> Iterator[Service]:
    """Run `ratekeeper serve` in `folder`, on free ports."""
    grpc_port, http_port, spoe_port = grpc_port or free_port(), free_port(), free_port()
    ports = ["--grpc", f"127.0.0.1:{grpc_port}", "--http", f"127.0.0.1:{http_port}"]
    command = [RATEKEEPER, "serve", *arguments, *ports, "--spoe", f"127.0.0.1:{spoe_port}"]
    with child(command, folder / f"ratekeeper-{http_port}.log", env) as running:
        running.wait_until(lambda: "ready:" in running.log if ready else is_listening(http_port))
        yield Service(running.process, running.log_file, grpc_port, http_port, spoe_port)


@contextmanager
def local_cluster(folder: Path, shards: int = 3) -> Iterator[list[str]]:
    """A Redis Cluster whose shards have equal runs of slots. Gives their URLs, in that order."""
    with ExitStack() as stack:
        nodes: list[tuple[str, Redis]] = []
        for shard in range(shards):
            port, bus_port = free_port(), free_port()
            options = "--cluster-enabled", "yes", "--cluster-port", str(bus_port)
            url = stack.enter_context(local_redis(folder / f"node-{port}", *options, port=port))
            node = stack.enter_context(Redis.from_url(url))
            first, last = (16384 * each // shards for each in (shard, shard + 1))
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last - 1)
            for _, other in nodes:
                other.execute_command("CLUSTER", "MEET", "127.0.0.1", port, bus_port)
            nodes.append((url, node))
        wait_until(lambda: all(node.cluster("info")["cluster_state"] == "ok" for _, node in nodes))
        yield [url for url, _ in nodes]


@contextmanager
def local_sentinel(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """A primary, its replica and a sentinel. Gives the URL for all, and the servers' own."""
    ports = [free_port() for _ in range(3)]
    with ExitStack() as stack:
        quick = "--repl-diskless-sync-delay", "0"
        following = "--replicaof", "127.0.0.1", str(ports[0])
        urls = [
            stack.enter_context(local_redis(folder / "primary", *quick, port=ports[0])),
            stack.enter_context(local_redis(folder / "replica", *following, port=ports[1])),
        ]
        wait_until(lambda: Redis.from_url(urls[1]).info()["master_link_status"] == "up")
        config = folder / "sentinel.conf"
        config.write_text(
            f"bind 127.0.0.1\nport {ports[2]}\nsentinel monitor main 127.0.0.1 {ports[0]} 1\n"
        )
        running = stack.enter_context(
            child([find_server(), config, "--sentinel"], folder / "sentinel.log")
        )
        running.wait_until(lambda: "+slave" in running.log)
        yield f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{ports[2]}/main", urls
