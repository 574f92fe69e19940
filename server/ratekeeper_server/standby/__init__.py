"""Decides on a Redis of the instance's own, when the shared one gives no verdict or has no room."""

from ratekeeper_server.standby.standby import Standby

__all__ = ["Standby"]
