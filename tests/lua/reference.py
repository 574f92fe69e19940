"""What the algorithms must do, in exact arithmetic and with no thought for speed."""

from collections import defaultdict
from fractions import Fraction
from math import ceil

from ratekeeper_server.charges import BANNED, NEVER, OVER, REFUND, REFUSED, TAKE

LONGEST_WAIT_US = 100 * 365 * 86_400 * 10**6


class TokenBucket:
    def __init__(self, limit):
        self.rate = Fraction(max(limit.count, 1), limit.period_us)
        self.most_denied = 2 * max(limit.size, 1)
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


class SlidingWindow(SlidingLog):
    def add(self, cost, now, denied):
        part = ceil(Fraction(self.period, 32))
        if cost:
            self.spent = [[now if at // part == now // part else at, n] for at, n in self.spent]
            super().add(cost, now, denied=False)


# Leases that nobody releases are a log with the lease's length for a period.
COUNTERS = {
    "token_bucket": TokenBucket,
    "leaky_bucket": TokenBucket,
    "fixed_window": FixedWindow,
    "sliding_log": SlidingLog,
    "sliding_window": SlidingWindow,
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
        self.banned_until = defaultdict(int)

    def decide(self, request, now):
        steps = [Step(self, request, now, *charge) for charge in request.charges]
        levels = {}
        for step in steps:
            step.judge(levels)
        blocks = [(step.limit.quota, step.over and not step.limit.shadow) for step in steps]
        quotas = [blocked for is_quota, blocked in blocks if is_quota]
        refused = (False, True) in blocks or bool(quotas and all(quotas))
        return [step.apply(refused) for step in steps]


class Step:
    """One charge."""

    def __init__(self, world, request, now, limit, subject, cost, action):
        self.bans, self.now, self.max_delay = world.banned_until, now, request.max_delay_us
        self.limit, self.key, self.cost, self.action = limit, (limit, subject), cost, action
        self.counter = world.counters.setdefault(self.key, COUNTERS[limit.algorithm.name](limit))

    def delay(self):
        if self.limit.algorithm.name != "leaky_bucket" or self.action != TAKE or not self.cost:
            return 0
        backlog = max(self.counter.exact(self.now) + self.ahead, 0)
        return min(ceil(backlog / self.counter.rate), LONGEST_WAIT_US)

    def judge(self, levels):
        """`levels` is what each counter would hold after the request's earlier charges."""
        used, cost = self.counter.used(self.now), self.cost
        before = levels.get(self.key, used)
        level = levels[self.key] = max(before - cost, 0) if self.action == REFUND else before + cost
        self.ahead = before - used
        self.need = level - used + (cost == 0 and not self.limit.peer)
        self.full = used + self.need > self.limit.size
        self.turn = self.delay()
        barred = self.turn > self.max_delay or self.bans[self.key] > self.now
        self.over = self.action == TAKE and (self.full or barred)

    def apply(self, refused):
        limit, counter, now = self.limit, self.counter, self.now
        denied = self.action == TAKE and (refused or self.over)
        if self.action == REFUND:
            counter.refund(self.cost, now)
        elif not denied or limit.count_denied:
            counter.add(self.cost, now, denied)

        never = denied and self.need > limit.size
        pause, in_use = 0, counter.used(now)
        if denied:
            pause = 0 if never else wait(counter, limit.size - self.need, now)
            pause = max(pause, self.delay() - self.max_delay)
        elif in_use and limit.period_us:
            pause = wait(counter, max(min(in_use, limit.size) - 1, 0), now)
        reset = wait(counter, 0, now)
        if isinstance(counter, FixedWindow):
            reset = counter.period - now % counter.period

        ban = 0
        if self.action == TAKE:
            if self.full and self.cost and self.need <= limit.size and self.bans[self.key] <= now:
                self.bans[self.key] = now + limit.block_us
            ban = max(self.bans[self.key] - now, 0)
        flags = OVER * self.over | REFUSED * refused | NEVER * never | BANNED * bool(ban)
        left = 0 if ban else max(limit.size - counter.used(now), 0)
        return flags, left, max(pause, ban), max(reset, ban), 0 if denied else self.turn
