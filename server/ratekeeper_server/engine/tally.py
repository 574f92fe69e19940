"""What the engine has done lately. The hot path only adds to plain numbers."""

from collections import Counter


class Tally:
    def __init__(self) -> None:
        self.requests = 0  # that needed Redis
        self.unmatched = 0
        self.totals: Counter[str] = Counter()  # of rarer events
