"""Processes that die without a word."""

import signal
import sys
from time import monotonic, sleep

from chaos.instances import strike
from chaos.load import DOMAIN, request
from chaos.record import Period
from chaos.trial import LEASE_SECONDS, SLOTS, Trial
from harness.processes import child, wait_until
from ratekeeper.v1 import limiter_pb2 as pb

_HOLDER = f"""
import sys, time
from ratekeeper import Client

client = Client(sys.argv[1], domain="{DOMAIN}", on_failure="closed", timeout=10)
with client.hold({{"job": "1"}}, cost={SLOTS}):
    print("holding", flush=True)
    time.sleep(120)
"""


def _take(trial: Trial, limit: str, slots: int = 1) -> str:
    """The lease, or nothing if there is no room."""
    return trial.caller.check(request([(limit, "1")], slots, hold=True), timeout=20).lease


def instance_killed(trial: Trial) -> None:
    """an instance killed"""
    trial.store()
    trial.serve()
    leases = [_take(trial, "export") for _ in range(SLOTS)]  # from the instances in turn
    began = monotonic()
    strike(trial.instances[0], signal.SIGKILL)
    trial.instances[0].process.wait()
    trial.outage = Period(began, monotonic())
    trial.load.wait_for_verdicts(100)

    trial.require(not _take(trial, "export"), "a slot that is still held was given out")
    for lease in leases:
        trial.caller.release(pb.LeaseRequest(lease=lease), timeout=20)
    trial.require(_take(trial, "export", SLOTS), "the other instance could not free the slots")
    trial.replace(0)


def holder_killed(trial: Trial) -> None:
    """a lease holder killed"""
    trial.store()
    trial.serve()
    command = [sys.executable, "-c", _HOLDER, trial.instances[0].grpc]
    with child(command, trial.folder / "holder.log") as holder:
        holder.wait_until(lambda: "holding" in holder.log)
        alive_until = monotonic() + trial.form.outage_seconds * 2
        while monotonic() < alive_until:
            trial.require(not _take(trial, "job"), "a live holder's slot was given out")
            sleep(0.05)
        holder.process.kill()
        killed = monotonic()

    wait_until(lambda: _take(trial, "job", SLOTS), 60)
    seconds = monotonic() - killed
    trial.note(f"slots of a {LEASE_SECONDS} s lease back after {seconds:.1f} s")
    trial.require(seconds <= LEASE_SECONDS + trial.form.recovery, "the slots came back late")
