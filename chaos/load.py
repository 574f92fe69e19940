"""Steady load, balanced over the instances as a gateway would."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count
from random import Random
from time import monotonic

import grpc

from chaos.record import ADMITTED, REFUSED, Call, Key
from harness.processes import wait_until
from ratekeeper.v1 import limiter_pb2 as pb

DOMAIN = "chaos"
SIZE = 10
ALGORITHMS = "token_bucket", "sliding_log", "sliding_window", "fixed_window"
CALLERS = 8
PAUSE = 0.02  # between one caller's calls

# Values come and go, so that keys are filling and running over at every moment of a run. With
# these figures each is asked for about one and a half times its size.
_VALUES_IN_USE = 12
_CALLS_PER_VALUE = 30
_CHANNEL_OPTIONS = [
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),  # Otherwise all callers would share one connection.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


def request(keys: Iterable[Key], cost: int = 1, hold: bool = False) -> pb.CheckRequest:
    attributes = [pb.Attribute(name=name, value=value) for name, value in keys]
    return pb.CheckRequest(domain=DOMAIN, attributes=attributes, cost=cost, hold=hold)


class Caller:
    def __init__(self, ports: Iterable[int]) -> None:
        target = "ipv4:" + ",".join(f"127.0.0.1:{port}" for port in ports)
        self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self.check = self._channel.unary_unary(
            "/ratekeeper.v1.Limiter/Check",
            pb.CheckRequest.SerializeToString,
            pb.Decision.FromString,
        )
        self.release = self._channel.unary_unary(
            "/ratekeeper.v1.Limiter/Release",
            pb.LeaseRequest.SerializeToString,
            pb.LeaseResponse.FromString,
        )
        self._check_many = self._channel.unary_unary(
            "/ratekeeper.v1.Limiter/CheckMany",
            pb.CheckManyRequest.SerializeToString,
            pb.CheckManyResponse.FromString,
        )
        grpc.channel_ready_future(self._channel).result(20)

    def call(self, keys: tuple[Key, ...], deadline: float) -> Call:
        asked, sent = request(keys), monotonic()
        try:
            decision = self.check(asked, timeout=deadline)
        except grpc.RpcError as error:
            return Call(keys, sent, monotonic(), error.code().name)
        return Call(keys, sent, monotonic(), _outcome(decision), decision.degraded)

    def call_many(self, keys: Sequence[Key]) -> list[Call]:
        sent, decisions = monotonic(), self.decide(keys, cost=1)
        ended = monotonic()
        return [
            Call((key,), sent, ended, _outcome(decision), decision.degraded)
            for key, decision in zip(keys, decisions, strict=True)
        ]

    def decide(self, keys: Sequence[Key], cost: int) -> list[pb.Decision]:
        decisions: list[pb.Decision] = []
        for at in range(0, len(keys), 500):
            checks = [request([key], cost) for key in keys[at : at + 500]]
            decisions += self._check_many(pb.CheckManyRequest(checks=checks), timeout=20).decisions
        return decisions

    def used(self, keys: Sequence[Key]) -> dict[Key, int]:
        """Reads the counts without spending."""
        looks = self.decide(keys, cost=0)
        if errors := {each.error.message for each in looks if each.HasField("error")}:
            raise RuntimeError(f"the counts could not be read: {errors}")
        if any(each.degraded for each in looks):
            raise RuntimeError("the counts were read from a standby")
        return {key: SIZE - each.limit.remaining for key, each in zip(keys, looks, strict=True)}

    def close(self) -> None:
        self._channel.close()


def _outcome(decision: pb.Decision) -> str:
    if decision.HasField("error"):
        return next(code.name for code in grpc.StatusCode if code.value[0] == decision.error.code)
    return ADMITTED if decision.allowed else REFUSED


Mix = Callable[[Random, int], tuple[Key, ...]]
"""A mix chooses the keys of the call that has this number."""


def usual_mix(random: Random, number: int) -> tuple[Key, ...]:
    """Half of the requests meet one limit, and half meet three."""
    oldest = number // _CALLS_PER_VALUE
    names = random.sample(ALGORITHMS, random.choice([1, 3]))
    return tuple((name, str(oldest + random.randrange(_VALUES_IN_USE))) for name in names)


class Load:
    """Runs a thread for each caller, which waits for each answer."""

    def __init__(self, callers: Sequence[Caller], deadline: float, mix: Mix = usual_mix) -> None:
        self.calls: list[Call] = []
        self._callers, self._deadline, self._mix = callers, deadline, mix
        self._numbers = count()
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[n]) for n in range(len(callers))]
        for thread in self._threads:
            thread.start()

    def _run(self, caller: int) -> None:
        random = Random(caller)
        while not self._stopping.is_set():
            keys = self._mix(random, next(self._numbers))
            call = self._callers[caller].call(keys, self._deadline)
            self.calls.append(replace(call, caller=caller))
            # Callers wake together, so that both instances decide on the same keys at once.
            self._stopping.wait(PAUSE - monotonic() % PAUSE)

    def wait_for_calls(self, number: int) -> None:
        goal = len(self.calls) + number
        wait_until(lambda: len(self.calls) >= goal, 60)

    def wait_for_verdicts(self, number: int) -> None:
        """Wait until Redis has judged that many new calls in a row."""
        self.wait_for_calls(number)
        wait_until(lambda: not any(call.missed_redis for call in self.calls[-number:]), 30)

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
