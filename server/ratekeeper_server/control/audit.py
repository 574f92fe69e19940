"""The log of what operators change."""

import logging

from ratekeeper_server.text import printable

log = logging.getLogger("ratekeeper_server.audit")


def record(by: str, change: str) -> None:
    log.info("%s", printable(f"{by} {change}"))
