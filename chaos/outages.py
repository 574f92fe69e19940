"""Redis goes away, and comes back with its data."""

from collections.abc import Callable
from contextlib import closing
from time import monotonic, sleep

from chaos.record import Period
from chaos.trial import Trial
from harness.processes import wait_until
from harness.proxy import FaultyProxy

REDIS_TIMEOUT = 1  # the default, after which the breaker must be open
APPEND_ONLY = "appendonly yes", "appendfsync no"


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


def interrupt(
    trial: Trial, seconds: float, harm: Callable[[], object], cure: Callable[[], object]
) -> Period:
    """Take Redis away for a while, and return the time in which it was certainly away."""
    began = monotonic()
    trial.watch_memory()
    harm()
    harmed = monotonic()
    sleep(seconds)
    wait_until(lambda: any(call.missed_redis for call in trial.load.calls))
    away = Period(harmed, monotonic())
    cure()
    trial.outage = Period(began, monotonic())
    if p99 := slowest_hundredth(trial, Period(began + REDIS_TIMEOUT * 1.2, away.end)):
        trial.note(f"p99 while down {p99 * 1000:.1f} ms")
        trial.require(p99 <= trial.form.open_breaker, "answers were slow with the breaker open")
    return away


def slowest_hundredth(trial: Trial, period: Period) -> float:
    """Return the 99th percentile of the waits of the calls sent then, or 0 if none was."""
    waits = sorted(c.ended - c.sent for c in trial.load.calls if period.start < c.sent < period.end)
    return waits[len(waits) * 99 // 100] if waits else 0


def paused(trial: Trial) -> None:
    """Redis paused"""
    (redis,) = trial.store().primaries
    trial.serve("--redis-timeout", str(REDIS_TIMEOUT))
    trial.note(f"for {trial.form.pause_seconds:g} s")
    interrupt(trial, trial.form.pause_seconds, redis.pause, redis.resume)


def restarted(trial: Trial) -> None:
    """Redis killed, and restarted from its append-only file"""
    (redis,) = trial.store(config=APPEND_ONLY).primaries
    trial.serve()
    interrupt(trial, trial.form.outage_seconds, redis.kill, redis.start)


def out_of_memory(trial: Trial) -> None:
    """Redis out of memory"""
    (redis,) = trial.store().primaries
    trial.serve()
    interrupt(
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
    interrupt(trial, trial.form.outage_seconds, lambda: None, redis.start)
    trial.outage = trial.outage and Period(began, trial.outage.end)
