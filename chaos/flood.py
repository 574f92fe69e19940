"""More new keys than Redis has room for."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from math import inf
from multiprocessing import get_context
from time import monotonic, sleep

from chaos import record
from chaos.load import Caller
from chaos.record import ADMITTED, Period
from chaos.trial import LOGINS_A_MINUTE, Trial

_BATCH = 250


def _send(ports: list[int], keys: int, rate: int) -> int:
    """Returns how many were not admitted."""
    missed, began = 0, monotonic()
    with closing(Caller(ports)) as caller:
        for first in range(0, keys, _BATCH):
            sleep(max(began + first / rate - monotonic(), 0))
            batch = [("daily", str(n)) for n in range(first, first + _BATCH)]
            missed += sum(not each.allowed for each in caller.decide(batch, cost=1))
    return missed


def key_flood(trial: Trial) -> None:
    """a flood of new keys"""
    form = trial.form
    config = [f"maxmemory {form.flood_memory_mb}mb", "maxmemory-policy volatile-lru"]
    (redis,) = trial.store(config=config).primaries
    trial.serve()
    trial.watch_memory()
    # The load's keys go idle, and are then evicted like any other.
    trial.may_lose = Period(-inf, inf)
    logins = []
    # In another process, so that it does not delay the callers that are being timed.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        ports = [each.grpc_port for each in trial.instances]
        flood = pool.submit(_send, ports, form.flood_keys, form.flood_rate)
        while not flood.done():
            logins.append(trial.caller.call((("login", "kim"),), form.deadline))
            sleep(0.02)
    record.save(logins, trial.folder / "logins.jsonl")

    seconds = logins[-1].ended - logins[0].sent
    allowed = LOGINS_A_MINUTE + int(seconds / 60 * LOGINS_A_MINUTE)
    admitted = sum(call.outcome == ADMITTED for call in logins)
    evicted = redis.info("stats")["evicted_keys"]
    trial.require(not flood.result(), f"{flood.result()} new keys were not admitted")
    trial.require(evicted, "Redis never ran out of room")
    trial.require(not any(call.has_failed for call in logins), "a login got no verdict")
    trial.require(admitted <= allowed, f"{admitted} logins were admitted, of {allowed} allowed")
    trial.note(f"{form.flood_keys:,} keys into {form.flood_memory_mb} MB, {evicted:,} evicted")
    trial.note(
        f"{LOGINS_A_MINUTE}/m admitted {admitted} of {len(logins):,} in {seconds:.0f} s"
        f" ({allowed} allowed)"
    )
