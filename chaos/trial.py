"""One scenario's servers, load and result."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from time import monotonic, sleep

import httpx
import psutil

from chaos import checker, record
from chaos.forms import Form
from chaos.instances import workers_of
from chaos.load import ALGORITHMS, CALLERS, DOMAIN, SIZE, Caller, Load
from chaos.record import LATE, Call, Key, Period
from harness import topologies
from harness.processes import wait_until
from harness.servers import Service, ratekeeper
from harness.topologies import Setup, Topology

SLOTS, LEASE_SECONDS, LOGINS_A_MINUTE = 3, 3, 5
DAILY = MONTHLY = 100
_REPORT_SECONDS = 1  # A worker tells the others of itself this often.

_LIMITS = {
    **{name: f"rate: {SIZE}/y, algorithm: {name}" for name in ALGORITHMS},
    "job": f"concurrency: {SLOTS}, lease: {LEASE_SECONDS}s",
    "export": f"concurrency: {SLOTS}, lease: 10m",
    "login": f"rate: {LOGINS_A_MINUTE}/m",
    "daily": f"rate: {DAILY}/d",
    "monthly": f"rate: {MONTHLY}/month, algorithm: fixed_window",
    "guess": "rate: 5/s, burst: 1, block_for: 1h",  # It refills, so only a ban keeps a caller out.
    "noise": "rate: 100/s",
}


def rules(limits: Mapping[str, str], on_failure: str = "error") -> str:
    """Each limit goes by the attribute of its own name."""
    return f"domain: {DOMAIN}\non_failure: {on_failure}\nlimits:\n" + "".join(
        f'  - {{name: {name}, when: {{{name}: "*"}}, per: {name}, {settings}}}\n'
        for name, settings in (_LIMITS | dict(limits)).items()
    )


@dataclass
class Result:
    calls: int = 0
    failed: int = 0
    slowest: float = 0
    recovery: float | None = None
    findings: checker.Findings = field(default_factory=checker.Findings)
    notes: list[str] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)


class Trial:
    """A scenario starts a store and the service, and then does its harm."""

    topology: Topology
    caller: Caller
    load: Load

    def __init__(self, form: Form, folder: Path, binary: str, stack: ExitStack) -> None:
        self.form, self.folder, self.stack = form, folder, stack
        self.rules_file = folder / "rules.yaml"
        self.instances: list[Service] = []
        self.result = Result()
        self.outage: Period | None = None  # only then, and while it recovers, may calls fail
        self.may_lose: Period | None = None
        self.expected_objections: set[str] = set()  # A control must draw each of these kinds.
        self.env: Mapping[str, str] = {}  # The instances get these variables.
        self.check: Callable[[list[Call], Mapping[Key, int]], checker.Findings] = self._check
        self.settle_seconds = 0.0  # The counts may take this long to become right.
        self.give_back_seconds: float | None = None  # It is set on a cluster.
        self._binary = binary
        self._logs: list[Path] = []
        self._memory_growth = self._allowed_growth = 0

    def store(
        self,
        shape: Callable[[Path, Setup], AbstractContextManager[Topology]] = topologies.single,
        config: Sequence[str] = (),
        failure_timeout_ms: int = Setup.failure_timeout_ms,
    ) -> Topology:
        setup = Setup(self._binary, config=config, failure_timeout_ms=failure_timeout_ms)
        self.topology = self.stack.enter_context(shape(self.folder, setup))
        if len(self.topology.primaries) > 1:  # The last refusals may still be giving back.
            self.give_back_seconds = self.settle_seconds = self.form.give_back_seconds
        return self.topology

    def serve(self, *options: str, url: str = "", ready: bool = True) -> None:
        """Start two instances and the load, and let it run for a while."""
        self.start_instances(*options, url=url, ready=ready)
        self.start_load(Load([self.caller] * CALLERS, self.form.deadline), wait=ready)

    def start_instances(
        self, *options: str, url: str = "", ready: bool = True, on_failure: str = "error"
    ) -> None:
        self.rules_file.write_text(rules({}, on_failure))
        env = self.env
        arguments = self.rules_file, "--redis", url or self.topology.url, *self.form.serve_options

        def start(grpc_port: int = 0) -> Service:
            service = self.stack.enter_context(
                ratekeeper(
                    self.folder, *arguments, *options, env=env, ready=ready, grpc_port=grpc_port
                )
            )
            self._logs.append(service.log_file)
            return service

        self._start = start
        with ThreadPoolExecutor() as pool:
            self.instances = list(pool.map(start, [0, 0]))
        self.caller = self.connect(*self.instances)

    def connect(self, *instances: Service) -> Caller:
        return self.stack.enter_context(closing(Caller(each.grpc_port for each in instances)))

    def start_load(self, load: Load, wait: bool = True) -> None:
        self.load = load
        self.stack.callback(load.stop)
        if wait:
            load.wait_for_calls(self.form.calls_around)

    def wait_for_company(self) -> None:
        """Wait until each instance has heard of the other, since a share depends on that."""
        urls = [f"{each.http}/metrics" for each in self.instances]
        wait_until(lambda: all("\nratekeeper_instances 2" in httpx.get(url).text for url in urls))
        if self.form.workers > 1:
            sleep(_REPORT_SECONDS)  # A scrape speaks for only one worker.

    def replace(self, index: int) -> None:
        """Start an instance on the gRPC port of one that has stopped."""
        self.instances[index] = self._start(self.instances[index].grpc_port)

    def watch_memory(self, allowed: int = 32 << 20) -> None:
        """From now on, no worker may grow by more than that many bytes."""
        self._allowed_growth = allowed
        processes = [worker for each in self.instances for worker in workers_of(each)]
        before = [each.memory_info().rss for each in processes]
        stopping = threading.Event()

        def watch() -> None:
            with suppress(psutil.Error):
                while not stopping.wait(0.02):
                    for process, start in zip(processes, before, strict=True):
                        growth = process.memory_info().rss - start
                        self._memory_growth = max(self._memory_growth, growth, 1)

        threading.Thread(target=watch, daemon=True).start()
        self.stack.callback(stopping.set)

    def note(self, text: str) -> None:
        self.result.notes.append(text)

    def require(self, condition: object, violation: str) -> None:
        if not condition:
            self.result.violations.append(violation)

    def judge(self) -> None:
        """Let the load run on after the fault, stop it, and check all that it was told."""
        self.load.wait_for_verdicts(self.form.calls_around)
        self.load.stop()
        calls = self.load.calls
        record.save(calls, self.folder / "verdicts.jsonl")
        self._judge_answers(calls)
        self._judge_counts(calls)
        if self._memory_growth:
            self.note(f"RSS +{self._memory_growth / 2**20:.0f} MB")
            self.require(self._memory_growth <= self._allowed_growth, "memory grew too much")
        self.require(all(each.process.poll() is None for each in self.instances), "a server died")
        for log in self._logs:
            self.require("Traceback" not in log.read_text(errors="replace"), f"a crash in {log}")

    def _judge_answers(self, calls: list[Call]) -> None:
        result, failed = self.result, [call for call in calls if call.missed_redis]
        result.calls, result.failed = len(calls), sum(call.has_failed for call in failed)
        result.slowest = max(call.ended - call.sent for call in calls)
        late = sum(call.outcome == LATE for call in calls)
        self.require(not late, f"{late} calls had no answer by their deadline")
        if self.outage:
            last = max((call.ended for call in failed), default=-inf)
            result.recovery = max(last - self.outage.end, 0)
            self.require(result.recovery <= self.form.recovery, "recovery took too long")
            failed = [call for call in failed if call.ended < self.outage.start]
        self.require(
            not failed, f"{len(failed)} calls missed Redis for no cause, such as {failed[:1]}"
        )

    def _check(self, calls: list[Call], used: Mapping[Key, int]) -> checker.Findings:
        return checker.check(calls, SIZE, used, self.may_lose, self.give_back_seconds)

    def _judge_counts(self, calls: list[Call]) -> None:
        keys = list({key for call in calls for key in call.keys})
        give_up_at = monotonic() + self.settle_seconds
        while True:
            found = self.check(calls, self.caller.used(keys))
            kinds = {each.partition(":")[0] for each in found.violations}
            has_all = self.expected_objections <= kinds and not found.lost
            if (has_all if self.expected_objections else not kinds) or monotonic() > give_up_at:
                break
            sleep(0.05)
        self.result.findings = found
        if self.expected_objections:
            missed = self.expected_objections - kinds
            self.require(not missed, f"the checker did not notice: {missed}")
            self.note(f"{len(found.violations)} objections: {', '.join(sorted(kinds))}")
        else:
            self.result.violations += found.violations
