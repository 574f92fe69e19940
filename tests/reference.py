"""What the algorithms must do, in exact arithmetic and with no thought for speed."""

from fractions import Fraction
from math import ceil

from ratekeeper_server.model import FORCE, NEVER, OVER, REFUND, REFUSED, TAKE

LONGEST_WAIT_US = 100 * 365 * 86_400 * 10**6


class TokenBucket:
    def __init__(self, limit):
        self.rate = Fraction(max(limit.count, 1), limit.period_us)
        self.most_denied = 2 * limit.size
        self.level, self.at = Fraction(0), 0

    def exact(self, now):
        return max(self.level - (now - self.at) * self.rate, 0)

    def used(self, now):
        return ceil(self.exact(now))

    def add(self, cost, now, denied):
        if denied:
            cost = min(cost, max(self.most_denied - self.used(now), 0))
        self.level, self.at = self.exact(now) + cost, now

    def refund(self, cost, now):
        self.level, self.at = max(self.exact(now) - cost, 0), now


class FixedWindow:
    def __init__(self, limit):
        self.period = limit.period_us
        self.counts = {}

    def used(self, now):
        return self.counts.get(now // self.period, 0)

    def add(self, cost, now, denied):
        self.counts[now // self.period] = self.used(now) + cost

    def refund(self, cost, now):
        self.counts[now // self.period] = max(self.used(now) - cost, 0)


class SlidingLog:
    def __init__(self, limit):
        self.period = limit.period_us or limit.lease_us
        self.most_denied = limit.count
        self.spent = []  # [time, cost]

    def used(self, now):
        return sum(cost for at, cost in self.spent if now - at < self.period)

    def add(self, cost, now, denied):
        most = max(self.used(now), self.most_denied)
        self.spent = [each for each in self.spent if now - each[0] < self.period and each[1]]
        self.spent.append([now, cost])
        if denied:
            self.refund(max(self.used(now) - most, 0), now)

    def refund(self, cost, now):
        for each in self.spent:
            if now - each[0] < self.period:
                part = min(cost, each[1])
                each[1] -= part
                cost -= part


# Leases that nobody releases are a log with the lease's length for a period.
COUNTERS = {
    "token_bucket": TokenBucket,
    "fixed_window": FixedWindow,
    "sliding_log": SlidingLog,
    "semaphore": SlidingLog,
}


def wait(counter, level, now):
    """The least time after which no more than `level` is in use."""
    low, high = 0, LONGEST_WAIT_US
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if counter.used(now + middle) <= level else (middle + 1, high)
    return low


class Reference:
    def __init__(self):
        self.counters = {}

    def counter(self, limit, subject):
        return self.counters.setdefault((limit, subject), COUNTERS[limit.algorithm.name](limit))

    def _needs(self, charges, now):
        """For each charge, the room that it needs once the earlier ones have had theirs."""
        trial = {}
        for limit, subject, cost, action in charges:
            before = self.counter(limit, subject).used(now)
            level = trial.get((limit, subject), before)
            level = trial[limit, subject] = (
                max(level - cost, 0) if action == REFUND else level + cost
            )
            yield level - before + (cost == 0 and not limit.peer)

    def decide(self, charges, now):
        needs = list(self._needs(charges, now))
        over = [
            action == TAKE and self.counter(limit, subject).used(now) + need > limit.size
            for (limit, subject, _, action), need in zip(charges, needs, strict=True)
        ]
        blocks = [(c[0].quota, o and not c[0].shadow) for c, o in zip(charges, over, strict=True)]
        quotas = [blocked for is_quota, blocked in blocks if is_quota]
        refused = (False, True) in blocks or bool(quotas and all(quotas))

        results = []
        for (limit, subject, cost, action), need, is_over in zip(charges, needs, over, strict=True):
            counter = self.counter(limit, subject)
            denied = action == TAKE and (refused or is_over)
            if action == REFUND:
                counter.refund(cost, now)
            elif action == FORCE or not denied or limit.count_denied:
                counter.add(cost, now, denied)
            never = denied and need > limit.size
            retry = wait(counter, limit.size - need, now) if denied and not never else 0
            reset = wait(counter, 0, now)
            if isinstance(counter, FixedWindow):
                reset = counter.period - now % counter.period
            flags = OVER * is_over | REFUSED * refused | NEVER * never
            results.append((flags, max(limit.size - counter.used(now), 0), retry, reset))
        return results
