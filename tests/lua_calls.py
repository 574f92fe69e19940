"""Runs the real script on a real Redis, at times that the test chooses."""

from typing import NamedTuple

from ratekeeper_server.model import NEVER, OVER, REFUSED, SECOND_US, TAKE, Algorithm, Limit
from ratekeeper_server.rules.files.quantities import rate as parse_rate
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.leases import hold_charges
from ratekeeper_server.store.script import SOURCE, PlainRequest, Script, outcomes

RATED = ["token_bucket", "fixed_window", "sliding_log", "sliding_window", "leaky_bucket"]
ALGORITHMS = [*RATED, "semaphore"]
START_US = 20_454 * 86_400 * SECOND_US  # a midnight in 2026
RECEIPT = Limit(counter=b"", algorithm=Algorithm.receipt, size=1, period_us=3600 * SECOND_US)


class Result(NamedTuple):
    flags: int
    remaining: int
    retry_us: int
    reset_us: int

    @property
    def allowed(self):
        return not self.flags & REFUSED

    @property
    def over(self):
        return bool(self.flags & OVER)

    @property
    def never(self):
        return bool(self.flags & NEVER)


Request = PlainRequest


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

    def batch(self, requests, now_us):
        """The results of each request's charges."""
        reply = self.db.execute_command(*self.script.command(requests, now_us))
        results = iter(outcomes(reply))
        return [[Result(*next(results)) for _ in request.charges] for request in requests]

    def request(self, charges, at=0, **fields):
        """`at` is in seconds from START_US."""
        self.last = Request(charges, **fields)
        return self.batch([self.last], START_US + round(at * SECOND_US))[0]

    def take(self, limit, cost=1, at=0, subject=b"", action=TAKE, **fields):
        return self.request([(limit, subject, cost, action)], at, **fields)[0]

    def passed(self, limit, times):
        return sum(self.take(limit, at=at).allowed for at in times)

    def on_lease(self, holds, action, at=0):
        """Whether the lease was still held."""
        return not any(result.over for result in self.request(hold_charges(holds, action), at))
