"""Redis goes away under limits with `on_failure: local`, and the standbys grant their shares."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from random import Random

from redis.crc import key_slot

from chaos import share_checker
from chaos.checker import Findings
from chaos.load import ALGORITHMS, CALLERS, DOMAIN, SIZE, Caller, Load, usual_mix
from chaos.outages import APPEND_ONLY, REDIS_TIMEOUT, interrupt, slowest_hundredth
from chaos.record import ADMITTED, Call, Key, Period
from chaos.share_checker import INSTANCES, Outage, instance_of
from chaos.trial import Trial
from harness import topologies
from harness.processes import wait_until
from ratekeeper_server.rules.loader import load
from ratekeeper_server.store.keys import Keys

_SPENT = [(name, f"spent{n}") for name in ALGORITHMS for n in range(4)]
_BANNED = [("guess", f"banned{n}") for n in range(16)]


def local_restarted(trial: Trial) -> None:
    """`local`: Redis killed, and restarted from its append-only file"""
    (redis,) = trial.store(config=APPEND_ONLY).primaries
    _go_without(trial, redis.kill, redis.start)


def local_paused(trial: Trial) -> None:
    """`local`: Redis paused"""
    (redis,) = trial.store().primaries
    _go_without(trial, redis.pause, redis.resume, "--redis-timeout", str(REDIS_TIMEOUT))


def local_shard_dead(trial: Trial) -> None:
    """`local`: one of three Cluster shards killed, and restarted"""
    shard = trial.store(partial(topologies.cluster, has_replicas=False), APPEND_ONLY).primaries[0]

    def restart() -> None:
        shard.start()
        wait_until(lambda: "cluster_state:ok" in shard.run("CLUSTER", "INFO"))

    _go_without(trial, shard.kill, restart)


def local_workers(trial: Trial) -> None:
    """`local`: Redis killed and restarted, with two workers in each instance"""
    (redis,) = trial.store(config=APPEND_ONLY).primaries
    trial.form = replace(trial.form, workers=2)
    _go_without(trial, redis.kill, redis.start)


def _go_without(
    trial: Trial, harm: Callable[[], object], cure: Callable[[], object], *options: str
) -> None:
    """Harm the first primary for a while, and have the trial judged by the outage's bound."""
    trial.start_instances(*options, on_failure="local")
    trial.wait_for_company()
    # Each caller keeps to one instance, so that the record tells whose share it met.
    callers = [trial.connect(trial.instances[instance_of(n)]) for n in range(CALLERS)]
    _bar(trial, callers[:INSTANCES])
    barred: list[Key] = []
    trial.start_load(Load(callers, trial.form.deadline, partial(_mix, barred)))
    trial.note(f"p99 before {slowest_hundredth(trial, Period(-inf, inf)) * 1000:.1f} ms")

    def harm_and_ask_for_barred_keys() -> None:
        harm()
        barred.extend(_SPENT + _BANNED)  # So far only one worker of each instance has met them.

    away = interrupt(trial, trial.form.standby_seconds, harm_and_ask_for_barred_keys, cure)
    assert trial.outage
    began = trial.outage.start

    def check(calls: list[Call], used: Mapping[Key, int]) -> Findings:
        keys = _on_first_primary(trial, used)
        outage = Outage(began, away, keys, set(barred), trial.give_back_seconds)
        return share_checker.check(calls, SIZE, used, outage)

    trial.check, trial.settle_seconds = check, trial.form.recovery
    trial.load.wait_for_verdicts(50)
    _note_degraded(trial, barred, away)


def _note_degraded(trial: Trial, barred: list[Key], away: Period) -> None:
    degraded = [call for call in trial.load.calls if call.is_degraded]
    of_barred = [call for call in degraded if call.keys[0] in barred]
    passed = [call.sent - away.start for call in of_barred if call.outcome == ADMITTED]
    trial.require(of_barred, "no standby was asked for a spent or banned key")
    trial.note(f"{len(degraded):,} degraded")
    last = f", the last {max(passed):.2f} s into the outage" if passed else ""
    trial.note(f"{len(passed)} of {len(of_barred)} calls for spent or banned keys passed{last}")


def _bar(trial: Trial, callers: Iterable[Caller]) -> None:
    """Spend some keys and ban others, and have each of these callers refused for them all."""
    trial.caller.decide(_SPENT, cost=SIZE)
    trial.caller.decide(_BANNED * 2, cost=1)
    for caller in callers:
        has_passed = any(each.allowed for each in caller.decide(_SPENT + _BANNED, cost=1))
        trial.require(not has_passed, "a spent or banned key passed before the fault")


def _mix(barred: list[Key], random: Random, number: int) -> tuple[Key, ...]:
    """Ask for most keys often enough to spend both shares, and for some too seldom to fill them.

    Only a key with room left can show that its use was added to Redis twice.
    """
    roll, keys = random.random(), usual_mix(random, number // 2)
    if barred and roll < 0.1:
        return (random.choice(barred),)
    return tuple((name, f"seldom{value}") for name, value in keys) if roll > 0.85 else keys


def _on_first_primary(trial: Trial, keys: Iterable[Key]) -> set[Key]:
    """Find them by their names in Redis, so as not to take the instances' word for it."""
    domain, names = load([trial.rules_file]).domains[DOMAIN.encode()], Keys()
    end = 16384 // len(trial.topology.primaries)

    def slot(name: str, value: str) -> int:
        (plan, subjects, _), _ = domain.match([(name.encode(), value.encode())], None, 1)
        return key_slot(names.counter(plan.limits[0], subjects[0]))

    return {key for key in keys if slot(*key) < end}
