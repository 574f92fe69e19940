"""Single Redis, Sentinel and Cluster, each with optional credentials and TLS."""

import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import trustme
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness.processes import ROOT, Child, child, free_port, wait_until
from ratekeeper_server.store.embedded import find_server

# Debian's Redis, and the two that .ci/run installs from conda-forge.
SERVERS = {
    "redis-7.0": Path("/usr/bin/redis-server"),
    "redis-newest": ROOT / ".tools/redis/bin/redis-server",
    "valkey": ROOT / ".tools/valkey/bin/valkey-server",
}

_HOST = "127.0.0.1"
_SLOTS = 16384


@dataclass(frozen=True)
class Setup:
    """What all servers of a topology have in common."""

    binary: str | Path = field(default_factory=find_server)
    password: str = ""  # of `user` if there is one, and of the sentinels
    user: str = ""
    acl: str = "~* +@all"  # all that `user` may do
    tls: bool = False
    failure_timeout_ms: int = 30_000  # of silence, after which a primary is replaced
    config: Sequence[str] = ()  # more lines for each data node

    @property
    def admin_password(self) -> str:
        """For the servers among themselves, and for the harness."""
        return f"admin-{self.password}" if self.user else self.password

    @cached_property
    def authority(self) -> trustme.CA:
        return trustme.CA()


class Node:
    """One server process. It keeps its port and its files when it is started again."""

    def __init__(self, folder: Path, setup: Setup, stack: ExitStack) -> None:
        self.port = free_port()
        self.folder = folder / f"node-{self.port}"
        self.folder.mkdir(parents=True)
        self._setup, self._stack = setup, stack
        self._arguments: list[object] = []
        self._child: Child
        self._ca = self.folder / "ca.pem"

    def configure(self, *lines: str, is_sentinel: bool = False) -> None:
        setup = self._setup
        password = setup.password if is_sentinel else setup.admin_password
        config = [f"bind {_HOST}", *self._listening(), *lines]
        if password:
            config.append(f'requirepass "{password}"')
        if not is_sentinel:
            config += ['save ""', "repl-diskless-sync-delay 0", f'masterauth "{password}"']
            if setup.user:
                config.append(f'user {setup.user} on ">{setup.password}" {setup.acl}')
            config += setup.config
        (self.folder / "server.conf").write_text("\n".join(config) + "\n")
        self._arguments = [self.folder / "server.conf", *["--sentinel"] * is_sentinel]
        self.admin = Redis(
            _HOST,
            self.port,
            password=password or None,
            ssl=setup.tls,
            ssl_ca_certs=str(self._ca),
            protocol=2,
            decode_responses=True,
            socket_timeout=20,
            retry=Retry(NoBackoff(), 1),  # for a connection from before a restart
        )
        self._stack.callback(self.admin.close)

    def _listening(self) -> list[str]:
        if not self._setup.tls:
            return [f"port {self.port}"]
        authority, own = self._setup.authority, self.folder / "server.pem"
        authority.cert_pem.write_to_path(self._ca)
        authority.issue_cert(_HOST).private_key_and_cert_chain_pem.write_to_path(own)
        return [
            "port 0",
            f"tls-port {self.port}",
            f'tls-cert-file "{own}"',
            f'tls-key-file "{own}"',
            f'tls-ca-cert-file "{self._ca}"',
            "tls-auth-clients no",
            "tls-replication yes",
            "tls-cluster yes",
        ]

    def start(self) -> None:
        command = [self._setup.binary, *self._arguments]
        self._child = self._stack.enter_context(child(command, self.folder / "server.log"))
        # SIGTERM would not reach a paused server, and a primary would wait for its replicas.
        self._stack.callback(_kill, self._child.process)
        self._child.wait_until(self._answers)

    def _answers(self) -> bool:
        try:
            return bool(self.admin.ping())
        except RedisError:
            return False

    def kill(self) -> None:
        _kill(self._child.process)

    def pause(self) -> None:
        self._child.process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._child.process.send_signal(signal.SIGCONT)

    def run(self, *command: object) -> Any:
        return self.admin.execute_command(*command)

    def info(self, section: str) -> Any:
        return self.admin.info(section)

    @property
    def is_primary(self) -> bool:
        return bool(self.info("replication")["role"] == "master")

    @property
    def url(self) -> str:
        return self.url_of([self.port])

    def url_of(self, ports: Sequence[int], sentinel_name: str = "") -> str:
        """Ratekeeper's URL for these ports, with this node's credentials and authority."""
        setup = self._setup
        scheme = "redis" + "s" * setup.tls + "+sentinel" * bool(sentinel_name)
        login = f"{setup.user}:{quote(setup.password, safe='')}@" if setup.password else ""
        hosts = ",".join(f"{_HOST}:{port}" for port in ports)
        query = {"ssl_ca_certs": str(self._ca)} if setup.tls else {}
        if sentinel_name and setup.password:
            query["sentinel_auth"] = setup.password
        path = f"/{sentinel_name}" if sentinel_name else ""
        return f"{scheme}://{login}{hosts}{path}?{urlencode(query)}".removesuffix("?")


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


@dataclass
class Topology:
    """The roles are those at the start. The nth replica follows the nth primary."""

    url: str
    primaries: list[Node]
    replicas: list[Node] = field(default_factory=list)
    sentinel: Node | None = None

    def wait_for_replicas(self) -> None:
        """Until they have all that was written before this call."""
        for primary, replica in zip(self.primaries, self.replicas, strict=False):
            _wait_for_replica(primary, replica)


def _wait_for_replica(primary: Node, replica: Node) -> None:
    written = primary.info("replication")["master_repl_offset"]

    def has_caught_up() -> bool:
        state = replica.info("replication")
        is_up = state.get("master_link_status") == "up"
        return bool(is_up and state["slave_repl_offset"] >= written)

    wait_until(has_caught_up)


def _started(folder: Path, setup: Setup, stack: ExitStack, *lines: str) -> Node:
    node = Node(folder, setup, stack)
    node.configure(*lines)
    node.start()
    return node


@contextmanager
def single(folder: Path, setup: Setup | None = None) -> Iterator[Topology]:
    with ExitStack() as stack:
        node = _started(folder, setup or Setup(), stack)
        yield Topology(node.url, [node])


@contextmanager
def sentinel(folder: Path, setup: Setup | None = None) -> Iterator[Topology]:
    """A primary named `main`, its replica and a sentinel. The URL lists a dead sentinel first."""
    setup = setup or Setup()
    with ExitStack() as stack:
        primary = _started(folder, setup, stack)
        replica = _started(folder, setup, stack, f"replicaof {_HOST} {primary.port}")
        _wait_for_replica(primary, replica)
        watcher = Node(folder, setup, stack)
        watcher.configure(
            f"sentinel monitor main {_HOST} {primary.port} 1",
            f"sentinel down-after-milliseconds main {setup.failure_timeout_ms}",
            *[f'sentinel auth-pass main "{setup.admin_password}"'] * bool(setup.password),
            is_sentinel=True,
        )
        watcher.start()
        wait_until(lambda: watcher.run("SENTINEL", "REPLICAS", "main"))
        url = watcher.url_of([free_port(), watcher.port], "main")
        yield Topology(url, [primary], [replica], watcher)


@contextmanager
def cluster(
    folder: Path, setup: Setup | None = None, shards: int = 3, has_replicas: bool = True
) -> Iterator[Topology]:
    """The primaries have equal runs of slots, in order."""
    setup = setup or Setup()
    with ExitStack() as stack:
        bus_ports = {}
        for epoch in range(1, 1 + shards * (1 + has_replicas)):
            bus_port = free_port()
            node = _started(
                folder,
                setup,
                stack,
                "cluster-enabled yes",
                f"cluster-port {bus_port}",
                f"cluster-node-timeout {setup.failure_timeout_ms}",
                "cluster-replica-validity-factor 0",
                "cluster-allow-replica-migration no",
                "cluster-require-full-coverage no",
            )
            node.run("CLUSTER", "SET-CONFIG-EPOCH", epoch)
            bus_ports[node] = bus_port
        nodes = list(bus_ports)
        topology = Topology(nodes[0].url, nodes[:shards], nodes[shards:])
        for shard, node in enumerate(topology.primaries):
            first, last = (_SLOTS * each // shards for each in (shard, shard + 1))
            node.run("CLUSTER", "ADDSLOTSRANGE", first, last - 1)

        _spread(bus_ports, "master", len(nodes))
        for primary, replica in zip(topology.primaries, topology.replicas, strict=False):
            replica.run("CLUSTER", "REPLICATE", primary.run("CLUSTER", "MYID"))
        _spread(bus_ports, "slave", len(topology.replicas))
        topology.wait_for_replicas()
        wait_until(lambda: all("cluster_state:ok" in n.run("CLUSTER", "INFO") for n in nodes))
        yield topology


def _spread(bus_ports: dict[Node, int], role: str, count: int) -> None:
    """Until each node knows `count` nodes in that role. Gossip alone would take many seconds."""

    def is_known() -> bool:
        behind = [node for node in bus_ports if node.run("CLUSTER", "NODES").count(role) < count]
        for node in behind:
            for other in bus_ports.keys() - {node}:
                other.run("CLUSTER", "MEET", _HOST, node.port, bus_ports[node])
        return not behind

    wait_until(is_known)


@contextmanager
def local_cluster(folder: Path, shards: int = 3) -> Iterator[list[str]]:
    """A plain cluster without replicas. Gives the shards' URLs, in the order of their slots."""
    with cluster(folder, shards=shards, has_replicas=False) as topology:
        yield [node.url for node in topology.primaries]


@contextmanager
def local_sentinel(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """A plain Sentinel group. Gives the URL for all, and those of the primary and the replica."""
    with sentinel(folder) as topology:
        yield topology.url, [node.url for node in topology.primaries + topology.replicas]
