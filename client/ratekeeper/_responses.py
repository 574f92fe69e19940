"""Reads from an application's response what the middleware must report."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Final

from ratekeeper._costs import amounts_of
from ratekeeper._types import ConfigurationError
from ratekeeper.shared.cost_header import costs_in_header

log = logging.getLogger("ratekeeper")

COST_HEADER: Final = "ratekeeper-cost"


def costs_in(values: Iterable[str]) -> dict[str, float]:
    """Read the values of Ratekeeper-Cost. A bad one is logged, so that the status still counts."""
    text = ",".join(values)
    try:
        return amounts_of(costs_in_header(text))
    except ValueError as error:
        log.warning("the header Ratekeeper-Cost: %.200r is not counted: %s", text, error)
        return {}


@contextmanager
def reporting() -> Iterator[None]:
    """Surround the report of a response, which must reach its user whatever the report does."""
    try:
        yield
    except (ConfigurationError, ValueError) as error:
        log.warning("a response was not reported: %s", error)
