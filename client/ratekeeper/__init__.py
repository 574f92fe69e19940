"""The client of the Ratekeeper service. docs/client.md is its manual."""

from ratekeeper._async import AsyncClient
from ratekeeper._channels import TLS
from ratekeeper._failures import Unavailable
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._sync import Client
from ratekeeper._types import (
    ConfigurationError,
    Decision,
    Limit,
    RateLimited,
    Reason,
    Response,
    Usage,
)

__all__ = [
    "TLS",
    "AsyncClient",
    "Client",
    "ConfigurationError",
    "Decision",
    "Limit",
    "Priority",
    "RateLimited",
    "Reason",
    "Response",
    "Shedder",
    "Unavailable",
    "Usage",
]
