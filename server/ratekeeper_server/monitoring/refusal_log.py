"""Logs refusals, at a pace that no flood can raise."""

import logging
from typing import Final

log = logging.getLogger(__name__)

BURST: Final = 20
LINES_PER_SECOND: Final = 0.2


class RefusalLog:
    """Logs the most refused callers of each second."""

    def __init__(self, level: str) -> None:
        self._level = logging.getLevelNamesMapping().get(level.upper())
        self._allowance = float(BURST)
        self._unlogged = 0

    def second_ended(self, refusals: int, callers: list[tuple[str, str, str, int]]) -> int:
        """Return how many of the callers were logged. They come with the most refused first."""
        self._allowance = min(self._allowance + LINES_PER_SECOND, BURST)
        self._unlogged += refusals
        if not self._level:
            return 0
        shown = callers[: min(int(self._allowance), 5)]
        self._allowance -= len(shown)
        self._unlogged -= sum(count for *_, count in shown)
        for position, (domain, limit, caller, count) in enumerate(shown, 1):
            others = self._unlogged if position == len(shown) else 0
            self._unlogged -= others
            fields = {"domain": domain, "limit": limit, "caller": caller, "refused": count}
            name = f"{domain}/{limit}"
            more = f" ({others:,} more are not logged)" if others else ""
            message = "%r refused %d of %s%s"
            log.log(self._level, message, name, count, caller, more, extra={"fields": fields})
        return len(shown)
