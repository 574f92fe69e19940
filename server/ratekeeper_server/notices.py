"""Signs of a wrong set-up that only traffic reveals. Each is logged once, and told to `doctor`."""

import logging
from time import monotonic
from typing import Final

from ratekeeper_server.text import printable

log = logging.getLogger(__name__)

MOST: Final = 64  # callers choose some of the words, so they must not be able to fill the log
RECENT_SECONDS: Final = 60

_last_seen: Final[dict[str, float]] = {}


def notice(message: str) -> None:
    if message not in _last_seen:
        if len(_last_seen) >= MOST:
            return
        log.warning("%s", printable(message))
    _last_seen[message] = monotonic()


def recent() -> list[str]:
    since = monotonic() - RECENT_SECONDS
    return [printable(message) for message, at in _last_seen.items() if at > since][:10]
