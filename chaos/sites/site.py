"""Redis, two instances, the application and one entrance to it."""

import json
import logging
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from chaos.forms import Form
from chaos.sites.bounds import Counts
from chaos.sites.entrances import Entrance
from chaos.sites.plan import BUDGET, DOMAIN, RULES, SLOTS, Arrival, target
from harness import topologies
from harness.gateways import gateway, with_second_instance
from harness.processes import ROOT, Child, child, find_program, free_port, is_listening, wait_until
from harness.servers import Service, ratekeeper
from ratekeeper import Client, Decision

# `Site.ask` meets outages on purpose, and its warnings would land in the table.
logging.getLogger("ratekeeper").addHandler(logging.NullHandler())


def program(name: str) -> str:
    if path := find_program(name):
        return path
    raise RuntimeError(f"{name} is not installed")


class Site:
    """The servers of one entrance, which live through all the faults in turn."""

    def __init__(
        self, entrance: Entrance, form: Form, folder: Path, binary: str, stack: ExitStack
    ) -> None:
        self.entrance, self.form, self.folder, self.stack = entrance, form, folder, stack
        setup = topologies.Setup(binary, config=["appendonly yes", "appendfsync no"])
        (self.redis,) = stack.enter_context(topologies.single(folder, setup)).primaries
        (folder / "rules.yaml").write_text(RULES)
        with ThreadPoolExecutor() as pool:
            self.instances = list(pool.map(lambda _: self._start_instance(), range(2)))
        self._app_port, self._arrivals_file = free_port(), folder / "arrivals.jsonl"
        self.children: list[Child] = [*self.instances, self._start_application()]

    def _start_instance(self) -> Service:
        arguments = "rules.yaml", "--redis", self.redis.url, *self.form.serve_options
        return self.stack.enter_context(ratekeeper(self.folder, *arguments))

    def _start_application(self) -> Child:
        command: list[object] = [sys.executable, "-m", "chaos.sites.application"]
        command += self._app_port, self._arrivals_file
        if self.entrance.is_client:
            addresses = ",".join(each.grpc for each in self.instances)
            command += "--client", self.entrance.name, "--addresses", addresses
            command += "--timeout", self.form.client_timeout
        log = self.folder / "application.log"
        running = self.stack.enter_context(child(command, log, {"PYTHONPATH": str(ROOT)}))
        running.wait_until(lambda: is_listening(self._app_port))
        return running

    def restart_first_instance(self) -> None:
        """Run the first instance's command again, so that it has the same ports."""
        old = self.instances[0]
        assert isinstance(old.process.args, list)
        log = old.log_file.with_suffix(f".{len(self.children)}.log")
        new = self.stack.enter_context(child(old.process.args, log))
        new.wait_until(lambda: "ready:" in new.log)
        self.instances[0] = replace(old, process=new.process, log_file=log)
        self.children.append(new)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Give the port for visitors.

        A gateway starts anew each time, since it may shun an instance long after a fault, and the
        next fault would then test nothing.
        """
        if self.entrance.is_client:
            yield self._app_port
            return
        ports = {9000: self._app_port}
        for first, each in zip((8080, 8090), self.instances, strict=True):
            ports |= {first: each.http_port, first + 1: each.grpc_port, first + 2: each.spoe_port}
        with gateway(program(self.entrance.name), self.folder, ports, with_second_instance) as url:
            yield urlsplit(url).port or 0

    def arrivals(self, since: float) -> list[Arrival]:
        lines = self._arrivals_file.read_text().splitlines()
        return [each for line in lines if (each := Arrival(**json.loads(line))).came >= since]

    def ask(self, kind: str, user: str, cost: int = 0, instance: int = 1) -> Decision:
        """Ask an instance directly, past the entrance."""
        with Client(self.instances[instance].grpc, domain=DOMAIN, timeout=20) as client:
            return client.check({"path": target(kind, user)}, cost)

    def wait_for_redis(self) -> None:
        wait_until(lambda: not any(self.ask("browse", "probe", 0, n).degraded for n in (0, 1)))

    def counts(self, user: str) -> Counts:
        def used(kind: str, size: int) -> int:
            return int(size - (self.ask(kind, user).remaining or 0))

        return Counts(
            used("export", SLOTS) if self.entrance.takes_slots else None,
            used("generate", BUDGET) if self.entrance.is_client else None,
        )
