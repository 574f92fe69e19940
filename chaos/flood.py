"""One limit gets more new keys than Redis has room for, which must cost nobody else anything."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from time import monotonic, sleep

import psutil
import yaml

from chaos import record
from chaos.instances import workers_of
from chaos.load import Caller, request
from chaos.record import ADMITTED, Key
from chaos.share_checker import INSTANCES
from chaos.trial import DAILY, LOGINS_A_MINUTE, MONTHLY, SLOTS, Trial
from harness.processes import ROOT
from ratekeeper.v1 import limiter_pb2 as pb

_BATCH = 250
_WITNESSES = 200  # This many callers of each kind are there before the flood.
_USED = 7
_STANDBY_BYTES = 96 << 20  # This is 1.5 times the default of --standby-memory.


def key_flood(trial: Trial) -> None:
    """a flood of new keys"""
    form = trial.form
    config = [*_shipped_settings(), f"maxmemory {form.flood_memory_mb}mb"]
    (redis,) = trial.store(config=config).primaries
    trial.serve()
    trial.wait_for_company()
    trial.watch_memory()
    _make_witnesses(trial)
    logins = []
    # In another process, so that it does not delay the callers that are being timed.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        ports = [each.grpc_port for each in trial.instances]
        flood = pool.submit(_send, ports, form.flood_keys, form.flood_rate)
        while not flood.done():
            logins.append(trial.caller.call((("login", "kim"),), form.deadline))
            sleep(0.02)
    record.save(logins, trial.folder / "logins.jsonl")

    refused, overflowed = flood.result()
    evicted, peak = redis.info("stats")["evicted_keys"], redis.info("memory")["used_memory_peak"]
    trial.require(not refused, f"{refused} new keys were not admitted")
    trial.require(overflowed, "the flooded limit was never closed")
    trial.require(not evicted, f"{evicted} keys were evicted")
    trial.note(
        f"{form.flood_keys:,} keys into {form.flood_memory_mb} MB, {evicted:,} evicted, "
        f"{overflowed:,} judged on the standbys; Redis's peak {peak / 2**20:.1f} MB"
    )
    _check_witnesses(trial)
    _check_newcomers(trial)
    _check_logins(trial, logins)
    _check_standbys(trial)


def _shipped_settings() -> list[str]:
    """Return the compose file's options for Redis, as lines of a configuration file."""
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    return " ".join(services["redis"]["command"]).split(" --")[1:]


def _send(ports: list[int], keys: int, rate: int) -> tuple[int, int]:
    """Return how many were not admitted, and how many were degraded."""
    refused, degraded, began = 0, 0, monotonic()
    with closing(Caller(ports)) as caller:
        for first in range(0, keys, _BATCH):
            sleep(max(began + first / rate - monotonic(), 0))
            decisions = caller.decide([("daily", str(n)) for n in range(first, first + _BATCH)], 1)
            refused += sum(not each.allowed for each in decisions)
            degraded += sum(each.degraded for each in decisions)
    return refused, degraded


def _callers(limit: str, kind: str = "earlier") -> list[Key]:
    return [(limit, f"{kind}{n}") for n in range(_WITNESSES)]


def _make_witnesses(trial: Trial) -> None:
    """Make state that then lies idle, as Redis would evict first."""
    trial.caller.decide(_callers("monthly") + _callers("daily"), _USED)
    trial.caller.decide(_callers("guess") * 2, 1)
    for key in _callers("export"):
        trial.caller.check(request([key], SLOTS, hold=True), timeout=20)


def _check_witnesses(trial: Trial) -> None:
    intact = 0
    for limit, reason, remaining in (
        ("monthly", pb.Decision.WITHIN_LIMITS, MONTHLY - _USED - 1),
        ("daily", pb.Decision.WITHIN_LIMITS, DAILY - _USED - 1),
        ("guess", pb.Decision.BANNED, 0),
        ("export", pb.Decision.CONCURRENCY, 0),
    ):
        kept = sum(
            (each.reason, each.limit.remaining, each.degraded) == (reason, remaining, False)
            for each in trial.caller.decide(_callers(limit), 1)
        )
        trial.require(
            kept == _WITNESSES, f"{_WITNESSES - kept} callers of {limit} lost their state"
        )
        intact += kept
    trial.note(f"{intact} of {4 * _WITNESSES} earlier quotas, bans and slots intact")


def _check_newcomers(trial: Trial) -> None:
    """Another limit's new callers get all of it from Redis, and the flooded one's get a share."""
    caller = trial.connect(trial.instances[0])
    for limit, size, is_degraded in (
        ("monthly", MONTHLY, False),
        ("daily", DAILY // INSTANCES, True),
    ):
        for cost, is_allowed in (size, True), (1, False):
            answers = {(d.allowed, d.degraded) for d in caller.decide(_callers(limit, "new"), cost)}
            trial.require(
                answers == {(is_allowed, is_degraded)},
                f"new callers of {limit} were not held to {size}: {answers}",
            )


def _check_logins(trial: Trial, logins: list[record.Call]) -> None:
    seconds = logins[-1].ended - logins[0].sent
    allowed = LOGINS_A_MINUTE + int(seconds / 60 * LOGINS_A_MINUTE)
    admitted = sum(call.outcome == ADMITTED for call in logins)
    trial.require(not any(call.missed_redis for call in logins), "Redis did not judge a login")
    trial.require(admitted <= allowed, f"{admitted} logins were admitted, of {allowed} allowed")
    trial.note(
        f"{LOGINS_A_MINUTE}/m admitted {admitted} of {len(logins):,} in {seconds:.0f} s"
        f" ({allowed} allowed)"
    )


def _check_standbys(trial: Trial) -> None:
    largest = max(
        child.memory_info().rss
        for each in trial.instances
        for child in psutil.Process(each.process.pid).children(recursive=True)
        if child not in workers_of(each)
    )
    trial.note(f"a standby's RSS {largest / 2**20:.0f} MB")
    trial.require(largest <= _STANDBY_BYTES, "a standby outgrew its cap")
