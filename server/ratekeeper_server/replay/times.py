"""Times as logs write them."""

from calendar import month_abbr
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Final

from ratekeeper_server.model import SECOND_US

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)
_MONTHS: Final = {month_abbr[number].lower(): f"{number:02}" for number in range(1, 13)}
# 1980 to 2100. Within these, the size of a Unix time tells its unit.
_FIRST_US: Final = 315_532_800 * SECOND_US
_LAST_US: Final = 4_102_444_800 * SECOND_US


class Unreadable(Exception):
    """Why a line is not a request. The reason never quotes the line, which may hold secrets."""


def time_us(text: str) -> int:
    """Read `10/Oct/2025:13:55:36 -0700`, ISO 8601 (UTC unless it has a zone), or a Unix time."""
    try:
        if text[2:3] == "/":
            text = f"{text[7:11]}-{_MONTHS[text[3:6].lower()]}-{text[:2]}T{text[12:]}"
        if text[4:5] == "-" and ":" in text:
            moment = datetime.fromisoformat(text)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
            found = (moment - _EPOCH) // _MICROSECOND
        else:
            number = float(text)
            found = round(number * _unit_us(number))
    except KeyError, ValueError, OverflowError:
        raise Unreadable(
            "the time is not ISO 8601, a Unix time or like 10/Oct/2025:13:55:36 +0000"
        ) from None
    if not _FIRST_US <= found < _LAST_US:
        raise Unreadable("the time is not between 1980 and 2100")
    return found


@lru_cache(maxsize=1024)
def cached_time_us(text: bytes) -> int:
    """Read a time in whole seconds, which many lines share."""
    return time_us(text.decode("latin-1"))


def _unit_us(unix_time: float) -> float:
    """Seconds, milliseconds, microseconds or nanoseconds."""
    for below, unit_us in (1e11, 1e6), (1e14, 1e3), (1e17, 1):
        if unix_time < below:
            return unit_us
    return 1e-3


def time_text(moment_us: int) -> str:
    moment = _EPOCH + moment_us * _MICROSECOND
    precision = "milliseconds" if moment.microsecond else "seconds"
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")
