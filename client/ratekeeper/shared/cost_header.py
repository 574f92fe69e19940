"""Reads a response's Ratekeeper-Cost header, so that middleware and gateways count alike."""

import re
import sys
from typing import Final

MAX_NAMES: Final = 32  # The service would refuse a report with more, and so lose its status.
_MAX_LENGTH: Final = 300
_NUMBER: Final = r"\+?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_NAMED: Final = re.compile(rf"([^=\s]+)\s*=\s*({_NUMBER})")


def costs_in_header(text: str) -> dict[str, float]:
    """Read a value such as `output=312, usd=0.007`. Raises ValueError."""
    costs = {}
    for each in filter(None, map(str.strip, text.split(","))):
        if not (named := len(each) < _MAX_LENGTH and _NAMED.fullmatch(each)):
            raise ValueError(f"{_fault(each)}; write it as in `output=312, usd=0.007`")
        # A number too large for a float must still count, and infinity would be refused.
        costs[named[1]] = min(float(named[2]), sys.float_info.max)
        if len(costs) > MAX_NAMES:
            raise ValueError(f"it may name {MAX_NAMES} costs at most")
    return costs


def _fault(item: str) -> str:
    """Say what is wrong, but not the number, since each new text would be logged anew."""
    name, equals, number = map(str.strip, item.partition("="))
    if not (name and equals):
        return "one of its items is not NAME=NUMBER"
    cost = f"the cost {name[:64]!r}"
    if len(item) >= _MAX_LENGTH:
        return f"{cost} is too long"
    if len(name.split()) > 1:
        return f"{cost} has a space in its name"
    if re.fullmatch(f"-{_NUMBER}", number):
        return f"{cost} is negative"
    return f"{cost} is not a plain number" if number else f"{cost} has no number"
