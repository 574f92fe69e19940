"""A plain Redis, and Ratekeeper."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.processes import Child, child, free_port, is_listening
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
    admin_port: int = 0

    @property
    def grpc(self) -> str:
        return f"127.0.0.1:{self.grpc_port}"

    @property
    def admin(self) -> str:
        return f"127.0.0.1:{self.admin_port}"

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
    launch: Callable[..., AbstractContextManager[Child]] = child,
) -> Iterator[Service]:
    """Run `ratekeeper serve` in `folder`, on free ports."""
    grpc_port, http_port, spoe_port = grpc_port or free_port(), free_port(), free_port()
    ports = ["--grpc", f"127.0.0.1:{grpc_port}", "--http", f"127.0.0.1:{http_port}"]
    admin_port = free_port()
    ports += ["--admin", f"127.0.0.1:{admin_port}"]
    command = [RATEKEEPER, "serve", *arguments, *ports, "--spoe", f"127.0.0.1:{spoe_port}"]
    with launch(command, folder / f"ratekeeper-{http_port}.log", env) as running:
        running.wait_until(lambda: "ready:" in running.log if ready else is_listening(http_port))
        yield Service(
            running.process, running.log_file, grpc_port, http_port, spoe_port, admin_port
        )
