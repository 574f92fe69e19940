"""Dictionaries of results that can be worked out again, bounded in bytes.

When a budget is spent, its memos keep what they have and take nothing new. The first to come are
mostly the most frequent, and a flood of new values then costs no insertions and evicts nobody.
After much more has been turned away, they start afresh, since the frequent callers change.
"""

from typing import Any, Final, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_TURNOVER: Final = 8  # A budget starts afresh when it has turned away this many times its size.


class Budget:
    """The memory that some memos share."""

    __slots__ = ("floor", "left", "memos", "size")

    def __init__(self, size: int) -> None:
        self.size = self.left = size
        self.floor = -_TURNOVER * size
        self.memos: list[Memo[Any, Any]] = []

    def clear(self) -> None:
        for memo in self.memos:
            memo.clear()
        self.memos, self.left = [], self.size


# There are two budgets, so that end users' values cannot crowd out what is costly to work out.
CALLERS: Final = Budget(24 << 20)
PLANS: Final = Budget(16 << 20)


class Memo(dict[K, V]):
    """A dictionary that is filled by `keep`, and may be emptied at any time."""

    __slots__ = ("_budget",)

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    def keep(self, key: K, value: V, size: int) -> V:
        """Store the value if there is room for `size` more bytes, and return it."""
        budget = self._budget
        budget.left = left = budget.left - size
        if left >= 0:
            if not self:
                budget.memos.append(self)
            self[key] = value
        elif left < budget.floor:
            budget.clear()
        return value


def forget_all() -> None:
    """Free every memo, as after a reload, when most of them belong to the old rules."""
    CALLERS.clear()
    PLANS.clear()
