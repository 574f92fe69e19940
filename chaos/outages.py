"""Redis goes away, and comes back with its data."""

from collections.abc import Callable
from contextlib import closing
from time import monotonic, sleep

from chaos.record import Period
from chaos.trial import Trial
from harness.processes import wait_until
from harness.proxy import FaultyProxy

_REDIS_TIMEOUT = 1  # the default, after which the breaker must be open


def lost_reply(trial: Trial) -> None:
    """replies lost after the script ran"""
    proxy = trial.stack.enter_context(closing(FaultyProxy(trial.store().url)))
    trial.serve(url=proxy.url)
    began = ended = monotonic()
    for _ in range(trial.form.repeats * 2):
        proxy.drop_next_reply = True
        wait_until(lambda: not proxy.drop_next_reply)
        ended = monotonic()
        trial.load.wait_for_verdicts(50)
    trial.outage = Period(began, ended)
    trial.note(f"{trial.form.repeats * 2} replies")


def _interrupt(
    trial: Trial, seconds: float, harm: Callable[[], object], cure: Callable[[], object]
) -> None:
    began = monotonic()
    trial.watch_memory()
    harm()
    sleep(seconds)
    wait_until(lambda: any(call.has_failed for call in trial.load.calls))
    down = Period(began + _REDIS_TIMEOUT * 1.2, monotonic())
    cure()
    trial.outage = Period(began, monotonic())
    waits = sorted(c.ended - c.sent for c in trial.load.calls if down.start < c.sent < down.end)
    if waits:
        p99 = waits[len(waits) * 99 // 100]
        trial.note(f"p99 while down {p99 * 1000:.1f} ms")
        trial.require(p99 <= trial.form.open_breaker, "answers were slow with the breaker open")


def paused(trial: Trial) -> None:
    """Redis paused"""
    (redis,) = trial.store().primaries
    trial.serve("--redis-timeout", str(_REDIS_TIMEOUT))
    trial.note(f"for {trial.form.pause_seconds:g} s")
    _interrupt(trial, trial.form.pause_seconds, redis.pause, redis.resume)


def restarted(trial: Trial) -> None:
    """Redis killed, and restarted from its append-only file"""
    (redis,) = trial.store(config=["appendonly yes", "appendfsync no"]).primaries
    trial.serve()
    _interrupt(trial, trial.form.outage_seconds, redis.kill, redis.start)


def out_of_memory(trial: Trial) -> None:
    """Redis out of memory"""
    (redis,) = trial.store().primaries
    trial.serve()
    _interrupt(
        trial,
        trial.form.outage_seconds,
        lambda: redis.run("CONFIG", "SET", "maxmemory", 1),
        lambda: redis.run("CONFIG", "SET", "maxmemory", 0),
    )


def not_there_yet(trial: Trial) -> None:
    """Redis not there yet"""
    (redis,) = trial.store().primaries
    redis.kill()
    began = monotonic()
    trial.serve(ready=False)
    _interrupt(trial, trial.form.outage_seconds, lambda: None, redis.start)
    trial.outage = trial.outage and Period(began, trial.outage.end)
