"""Turns the costs that callers state into exact numbers."""

from collections.abc import Iterable
from decimal import Decimal
from math import isfinite
from typing import Final

from ratekeeper_server.model import MAX_COST, Costs
from ratekeeper_server.text import quoted

MAX_NAMES: Final = 32


def exact_costs(stated: Iterable[tuple[str, float]]) -> Costs:
    """Take each number as the decimal that its sender meant. Raises ValueError."""
    costs = {}
    for name, number in stated:
        if not isfinite(number) or number < 0:
            which = f"the cost {quoted(name)}" if name else "a cost"
            raise ValueError(f"{which} must be a number from 0 up, not {number}")
        costs[name] = Decimal(f"{min(number, MAX_COST):.15g}")  # A double has 15 reliable digits.
        if len(costs) > MAX_NAMES:
            raise ValueError(f"a request may name {MAX_NAMES} costs at most")
    return costs
