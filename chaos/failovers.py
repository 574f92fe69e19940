"""A replica takes over. Only what it had not yet been sent may be lost."""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep

from redis import ResponseError

from chaos.record import Period
from chaos.trial import Trial
from harness import topologies
from harness.processes import wait_until
from harness.topologies import Node

_FAILURE_TIMEOUT_MS = 1000


def _fail_over(trial: Trial, harm: Callable[[Node], object]) -> None:
    """Recovery counts from the moment that the replica calls itself a primary."""
    primary, replica = trial.topology.primaries[0], trial.topology.replicas[0]
    replicated = monotonic()
    trial.topology.wait_for_replicas()
    harm(primary)
    harmed = monotonic()
    wait_until(lambda: replica.is_primary, 60)
    trial.outage = Period(replicated, monotonic())
    trial.may_lose = Period(replicated, harmed)
    trial.note(f"promoted after {trial.outage.end - harmed:.1f} s")


def sentinel_failover(trial: Trial) -> None:
    """Sentinel: the primary killed"""
    trial.store(topologies.sentinel, failure_timeout_ms=_FAILURE_TIMEOUT_MS)
    trial.serve()
    _fail_over(trial, Node.kill)


def cluster_failover(trial: Trial) -> None:
    """Cluster: a primary killed"""
    trial.store(topologies.cluster, failure_timeout_ms=_FAILURE_TIMEOUT_MS)
    trial.serve()
    _fail_over(trial, Node.kill)


def cluster_frozen(trial: Trial) -> None:
    """Cluster: a primary frozen, its sockets open"""
    trial.store(topologies.cluster, failure_timeout_ms=_FAILURE_TIMEOUT_MS)
    trial.serve()
    _fail_over(trial, Node.pause)


def cluster_demoted(trial: Trial) -> None:
    """Cluster: a primary demoted, its sockets open"""
    replica = trial.store(topologies.cluster).replicas[0]
    trial.serve()
    _fail_over(trial, lambda _: replica.run("CLUSTER", "FAILOVER"))
    trial.may_lose = None  # the primary stops writing until the replica has everything


def sentinel_demoted(trial: Trial) -> None:
    """Sentinel: the primary replaced, and still taking writes"""
    topology = trial.store(topologies.sentinel)
    trial.serve()

    def has_begun() -> bool:
        assert topology.sentinel
        with suppress(ResponseError):  # until it has heard from the replica
            return bool(topology.sentinel.run("SENTINEL", "FAILOVER", "main"))
        return False

    _fail_over(trial, lambda _: wait_until(has_begun))
    assert trial.outage
    left_at = _last_script_call(topology.primaries[0], trial)
    trial.may_lose = Period(trial.outage.start, left_at)
    seconds = left_at - trial.outage.end
    trial.note(f"old primary left {seconds:.1f} s later")
    trial.require(seconds <= trial.form.recovery, "the old primary was used for too long")


def _last_script_call(node: Node, trial: Trial) -> float:
    """A time after which the node ran no script, although the load went on."""
    seen, at, answered, began = -1, 0.0, 0, monotonic()
    while len(trial.load.calls) < answered + 200 or not at:
        scripts = node.info("commandstats")["cmdstat_evalsha"]["calls"]
        if scripts != seen:
            seen, at, answered = scripts, monotonic(), len(trial.load.calls)
        if at > began + 30:
            break
        sleep(0.02)
    return at
