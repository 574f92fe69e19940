"""Reads the costs that a gateway reports of a response."""

from ratekeeper.shared.cost_header import costs_in_header
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.model import NO_COSTS, Costs
from ratekeeper_server.notices import notice


def reported_costs(header: bytes) -> Costs:
    """Read a Ratekeeper-Cost header. A bad one is logged, so that the status still counts."""
    if not header:
        return NO_COSTS
    try:
        return exact_costs(costs_in_header(header.decode("latin-1")).items())
    except ValueError as error:
        notice(f"a response's Ratekeeper-Cost header is not counted: {error}")
        return NO_COSTS
