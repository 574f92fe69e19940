"""Decides requests. Every front end and command comes this way, and only parses and encodes."""

from ratekeeper_server.limiter.limiter import Limiter, UnknownDomain
from ratekeeper_server.limiter.request import (
    Abilities,
    Options,
    Origin,
    Replier,
    Request,
    StatedOrigin,
)
from ratekeeper_server.limiter.tickets import ABANDONED
from ratekeeper_server.limiter.verdict import Reason, Verdict
from ratekeeper_server.store.leases import complete_part

__all__ = [
    "ABANDONED",
    "Abilities",
    "Limiter",
    "Options",
    "Origin",
    "Reason",
    "Replier",
    "Request",
    "StatedOrigin",
    "UnknownDomain",
    "Verdict",
    "complete_part",
]
