"""Reads the costs that callers state. Each function raises ValueError."""

import re
from collections.abc import Iterable
from decimal import Decimal
from math import isfinite
from typing import Final

from ratekeeper_server.model import MAX_COST, Costs
from ratekeeper_server.text import quoted

MAX_NAMES: Final = 32
_NAMED: Final = re.compile(r"([^=\s]+)\s*=\s*([0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]{1,3})?)")


def exact_costs(stated: Iterable[tuple[str, float]]) -> Costs:
    """Take each number as the decimal that its sender meant. A double has 15 reliable digits."""
    costs = {}
    for name, number in stated:
        if not isfinite(number) or number < 0:
            which = f"the cost {quoted(name)}" if name else "a cost"
            raise ValueError(f"{which} must be a number from 0 up, not {number}")
        costs[name] = Decimal(f"{min(number, MAX_COST):.15g}")
        if len(costs) > MAX_NAMES:
            raise ValueError(f"a request may name {MAX_NAMES} costs at most")
    return costs


def costs_in_header(text: str) -> Costs:
    """Read a response's Ratekeeper-Cost header, such as `output=312, usd=0.007`."""
    stated = []
    for each in filter(None, map(str.strip, text.split(","))):
        if not (named := len(each) < 300 and _NAMED.fullmatch(each)):
            raise ValueError("write it as in `output=312, usd=0.007`")
        stated.append((named[1], min(float(named[2]), MAX_COST)))
    return exact_costs(stated)
