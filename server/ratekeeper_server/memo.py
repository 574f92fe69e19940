"""Dictionaries of results that can be worked out again, bounded in bytes.

When a budget is spent, its memos keep what they have and take nothing new. The first to come are
mostly the most frequent, and a flood of new values then costs no insertions and evicts nobody.
After much more has been turned away, they start afresh, since the frequent callers change.
"""

from typing import Any, Final

_USUAL_SIZE: Final = 500


class Budget:
    """The memory that some memos share."""

    __slots__ = ("floor", "left", "memos", "size")

    def __init__(self, size: int, turnover: int = 8) -> None:
        """The memos start afresh when they have turned away `turnover` times the size."""
        self.size = self.left = size
        self.floor = -turnover * size
        self.memos: list[Memo[Any, Any]] = []

    def is_spent(self) -> bool:
        """Return whether a result would be turned away, before its size has been worked out."""
        if self.left >= 0:
            return False
        self.left -= _USUAL_SIZE
        return self.left >= self.floor

    def clear(self) -> None:
        for memo in self.memos:
            memo.clear()
        self.memos, self.left = [], self.size


# The budgets are apart, so that end users' values cannot crowd out what is costly to work out.
# Larger ones for callers gain little: a hit outside the processor's cache costs half a miss.
CALLERS: Final = Budget(8 << 20)
ACCOUNTS: Final = Budget(4 << 20)
KEYS: Final = Budget(2 << 20)
NAMES: Final = Budget(1 << 20, turnover=1)
PLANS: Final = Budget(16 << 20)


class Memo[K, V](dict[K, V]):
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
    for budget in CALLERS, ACCOUNTS, KEYS, NAMES, PLANS:
        budget.clear()
