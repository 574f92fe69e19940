"""Routine changes, which must fail no call and lose no count."""

import time

import httpx
from redis.crc import key_slot

from chaos.load import ALGORITHMS
from chaos.trial import Trial, rules
from harness import topologies
from harness.processes import wait_until
from harness.servers import Service
from harness.topologies import Node
from ratekeeper_server.store.keys import TAGS

_KEYS_PER_MOVE = 10
_PAUSE_BETWEEN_MOVES = 0.02


def script_flush(trial: Trial) -> None:
    """SCRIPT FLUSH"""
    (redis,) = trial.store().primaries
    trial.serve()
    for _ in range(trial.form.repeats):
        redis.run("SCRIPT", "FLUSH")
        trial.load.wait_for_calls(50)
    trial.note(f"{trial.form.repeats} flushes")


def rule_reload(trial: Trial) -> None:
    """rule reload"""
    trial.store()
    trial.serve()
    for turn in range(trial.form.repeats):
        draft = trial.folder / "draft"
        draft.write_text(rules({f"new{turn}": "rate: 1/s"}))
        draft.replace(trial.rules_file)
        for each in trial.instances:
            _wait_for_loads(each, turn + 2)
    trial.note(f"{trial.form.repeats} reloads")


def _wait_for_loads(service: Service, number: int) -> None:
    wait_until(lambda: service.log.count("loaded rules") >= number)


def rolling_restart(trial: Trial) -> None:
    """rolling restart"""
    trial.store()
    trial.serve()
    for turn in range(trial.form.repeats):
        _wait_for_traffic(trial.instances[(turn + 1) % 2])
        old = trial.instances[turn % 2].process
        old.terminate()
        trial.require(old.wait(20) == 0, "an instance did not stop cleanly")
        trial.replace(turn % 2)
    trial.note(f"{trial.form.repeats} restarts")


def _wait_for_traffic(service: Service) -> None:
    def has_decided() -> bool:
        lines = httpx.get(f"{service.http}/metrics").text.splitlines()
        return any(float(x.split()[-1]) for x in lines if x.startswith("ratekeeper_decisions_t"))

    wait_until(has_decided)


def resharding(trial: Trial) -> None:
    """live resharding"""
    nodes = trial.store(topologies.cluster).primaries
    trial.serve()
    # Idle keys, so that a slot takes a while to move.
    idle = [(ALGORITHMS[n % 4], f"idle{n}") for n in range(trial.form.keys_per_slot * len(TAGS))]
    for at in range(0, len(idle), 100):
        trial.load.calls.extend(trial.caller.call_many(idle[at : at + 100]))
    slots = [key_slot(tag) for tag in TAGS[:: len(TAGS) // trial.form.slots_moved]]
    moved, began = 0, time.monotonic()
    for slot in slots:
        owner = slot * len(nodes) // 16384
        moved += _move(slot, *nodes[owner:], *nodes[:owner])
    seconds = (time.monotonic() - began) / len(slots)
    trial.require(moved, "no key was moved")
    trial.note(f"{moved:,} keys in {len(slots)} slots, {seconds:.1f} s a slot")


def _move(slot: int, source: Node, target: Node, *others: Node) -> int:
    """The steps of `redis-cli --cluster reshard`, slowed down. Returns the number of keys."""
    old, new = source.run("CLUSTER", "MYID"), target.run("CLUSTER", "MYID")
    target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", old)
    source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", new)
    moved = 0
    while keys := source.run("CLUSTER", "GETKEYSINSLOT", slot, _KEYS_PER_MOVE):
        source.run("MIGRATE", "127.0.0.1", target.port, "", 0, 10_000, "KEYS", *keys)
        moved += len(keys)
        time.sleep(_PAUSE_BETWEEN_MOVES)
    for node in target, source, *others:
        node.run("CLUSTER", "SETSLOT", slot, "NODE", new)
    return moved
