"""Runs the real script on a real Redis, at times that the test chooses."""

import time
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ratekeeper_server.charges import NEVER, OVER, REFUSED, TAKE, by_column, one_by_one
from ratekeeper_server.model import SECOND_US, Algorithm, Limit
from ratekeeper_server.rules.files.quantities import rate as parse_rate
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.leases import claim_charges
from ratekeeper_server.store.script import REPLAY_SOURCE, SOURCE, PlainRequest, Script, outcomes

RATED = ["token_bucket", "fixed_window", "sliding_log", "sliding_window", "leaky_bucket"]
ALGORITHMS = [*RATED, "semaphore"]
START_US = 20_454 * 86_400 * SECOND_US  # a midnight in 2026
RECEIPT = Limit(counter=b"", algorithm=Algorithm.receipt, size=1, period_us=3600 * SECOND_US)


class Result(NamedTuple):
    flags: int
    remaining: int
    wait_us: int
    reset_us: int
    delay_us: int

    @property
    def allowed(self):
        return not self.flags & REFUSED

    @property
    def over(self):
        return bool(self.flags & OVER)

    @property
    def never(self):
        return bool(self.flags & NEVER)


@dataclass
class Request:
    charges: list
    max_delay_us: float = inf
    taken_us: int = 0
    claims: list | None = None


def limit(algorithm, rate="10/m", size=None, counter=b"test", **fields):
    """A semaphore has as many slots as the rate's count, leased for its period."""
    parsed = parse_rate(rate)
    count = int(parsed.count)
    if algorithm == "semaphore":
        fields["lease_us"] = parsed.period_us
    else:
        fields |= {"count": count, "period_us": parsed.period_us}
    size = count if size is None else size
    return Limit(counter=counter, algorithm=Algorithm[algorithm], size=size, **fields)


class Lua:
    def __init__(self, db, prefix=""):
        self.db = db
        self.script = Script(Keys(prefix))
        db.script_load(SOURCE)
        db.script_load(REPLAY_SOURCE)

    def command(self, requests, now_us):
        """Without a time, Redis's own is used."""
        plain = [
            PlainRequest(
                by_column(each.charges),
                max_delay_us=each.max_delay_us,
                taken_us=[each.taken_us] * len(each.charges),
            )
            for each in requests
        ]
        # Redis expires keys by its own clock, which may run faster than the test's.
        expiry_base_us = time.time_ns() // 1000 + 60 * SECOND_US
        command = (
            self.script.command(plain)
            if now_us is None
            else self.script.replay_command({now_us: plain}, expiry_base_us)
        )
        for request, sent in zip(requests, plain, strict=True):
            request.claims = sent.claims
        return command

    def batch(self, requests, now_us):
        """The results of each request's charges."""
        results = iter(outcomes(self.db.execute_command(*self.command(requests, now_us))))
        return [[Result(*next(results)) for _ in request.charges] for request in requests]

    def request(self, charges, at=0, **fields):
        """`at` is in seconds from START_US."""
        self.last = Request(charges, **fields)
        return self.batch([self.last], START_US + round(at * SECOND_US))[0]

    def take(self, limit, cost=1, at=0, subject=b"", action=TAKE, **fields):
        return self.request([(limit, subject, cost, action)], at, **fields)[0]

    def passed(self, limit, times):
        return sum(self.take(limit, at=at).allowed for at in times)

    def on_lease(self, claims, action, at=0):
        """Whether the lease was still held."""
        return not any(
            result.over for result in self.request(one_by_one(claim_charges(claims, action)), at)
        )
