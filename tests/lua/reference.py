"""What the algorithms must do, in exact arithmetic and with no thought for speed."""

from collections import defaultdict
from datetime import datetime, time, timedelta
from fractions import Fraction
from math import ceil
from zoneinfo import ZoneInfo

from ratekeeper_server.charges import BANNED, CLEAR, FORCE, NEVER, OVER, REFUND, REFUSED, TAKE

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
        self.period, self.calendar = limit.period_us, limit.calendar
        self.counts = {}

    def end(self, now):
        if not self.calendar:
            return now - now % self.period + self.period
        # A month ends at the first local midnight that starts the caller's day, or a last day.
        zone = ZoneInfo(self.calendar.zone)
        day = datetime.fromtimestamp(now // 10**6, zone).date()
        while True:
            day += timedelta(1)
            is_last = (day + timedelta(1)).day == 1
            if day.day == self.calendar.day or (is_last and day.day < self.calendar.day):
                return int(datetime.combine(day, time(), zone).timestamp()) * 10**6

    def used(self, now):
        return self.counts.get(self.end(now), 0)

    def add(self, cost, now, denied):
        self.counts[self.end(now)] = self.used(now) + cost

    def refund(self, cost, now):
        self.counts[self.end(now)] = max(self.used(now) - cost, 0)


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
        self.earlier_bans = defaultdict(int)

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
        self.earlier_bans = world.earlier_bans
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

    def ban(self):
        ended, lengths = self.bans[self.key], self.limit.growing_bans_us or [self.limit.block_us]
        if ended <= self.now:
            earlier = self.earlier_bans[self.key] if self.now < ended + 2 * lengths[-1] else 0
            self.bans[self.key] = self.now + lengths[min(earlier, len(lengths) - 1)]
            self.earlier_bans[self.key] = earlier + 1

    def apply(self, refused):
        limit, counter, now = self.limit, self.counter, self.now
        denied = self.action == TAKE and (refused or self.over)
        if self.action == REFUND:
            counter.refund(self.cost, now)
        elif self.action == CLEAR:
            counter.__init__(limit)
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
            reset = counter.end(now) - now

        ban = 0
        if self.action == TAKE:
            if self.full and self.cost and self.need <= limit.size:
                self.ban()
            ban = max(self.bans[self.key] - now, 0)
        elif self.action == FORCE and self.cost and counter.used(now) >= limit.size:
            self.ban()
        flags = OVER * self.over | REFUSED * refused | NEVER * never | BANNED * bool(ban)
        left = 0 if ban else max(limit.size - counter.used(now), 0)
        return flags, left, max(pause, ban), max(reset, ban), 0 if denied else self.turn
