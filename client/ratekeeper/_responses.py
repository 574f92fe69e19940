"""Reads from an application's response what the middleware must report."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from ratekeeper._costs import amounts_of
from ratekeeper._types import ConfigurationError, Decision

log = logging.getLogger("ratekeeper")

COST_HEADER: Final = "ratekeeper-cost"
# The outermost middleware keeps a list under this key of the scope or environ. Every limiter
# within it adds its client and decision, since only one of them can read and strip the header.
UNREPORTED: Final = "ratekeeper.unreported"
_MAX_NAMES: Final = 32  # The service would refuse a report with more, and so lose its status.


def costs_in(values: Iterable[str]) -> dict[str, float]:
    """Read the values of Ratekeeper-Cost. A bad one is logged, so that the status still counts."""
    text = ",".join(values)
    try:
        named = [each.split("=") for each in text.split(",") if each.strip()]
        if not all(len(each) == 2 and len(each[0].split()) == 1 for each in named):
            raise ValueError("write it as in `output=312, usd=0.007`")
        if len(named) > _MAX_NAMES:
            raise ValueError(f"it may name {_MAX_NAMES} costs at most")
        return amounts_of({name.strip(): float(amount) for name, amount in named})
    except ValueError as error:
        log.warning("the header Ratekeeper-Cost: %.200r is not counted: %s", text, error)
        return {}


@contextmanager
def reporting(decision: Decision, costs: dict[str, float]) -> Iterator[None]:
    """Surround the report of a response, which must reach its user whatever the report does."""
    if decision._used is not None:  # Only a settlement can replace an estimate.
        decision._used.update(costs)
    try:
        yield
    except (ConfigurationError, ValueError) as error:
        log.warning("a response was not reported: %s", error)
