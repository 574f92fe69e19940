"""Numbers, durations and rates, as people type them. Each function raises ValueError."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Final

from ratekeeper_server.model import UNITS_US
from ratekeeper_server.text import quoted, suggest

MAX_COUNT: Final = 10**14
MAX_PERIOD_US: Final = 5 * UNITS_US["year"]

_SHORT: Final = {
    "millisecond": "ms",
    "second": "s sec secs",
    "minute": "m min mins",
    "hour": "h hr hrs",
    "day": "d",
    "week": "w wk",
    "month": "mo",
    "year": "y yr",
}
_SPELLINGS_US: Final = {
    spelling: length_us
    for unit, length_us in {"millisecond": 1000, **UNITS_US}.items()
    for spelling in (unit, f"{unit}s", *_SHORT[unit].split())
}
_MONTHS_IN: Final = {UNITS_US["month"]: 1, UNITS_US["year"]: 12}
_MAX_TEXT: Final = 80
_GROUPED: Final = re.compile(r"[1-9][0-9]{0,2}([,_'\s])[0-9]{3}(\1[0-9]{3})*(\.[0-9]+)?")
_DECIMAL: Final = re.compile(r"[0-9]+(\.[0-9]+)?|\.[0-9]+")
_DOTTED: Final = re.compile(r"[1-9][0-9]{0,2}(\.[0-9]{3})+")
_RATE: Final = re.compile(r"(.+?)\s*(?:r|reqs?|requests?)?\s*(?:/|\sper\s)\s*(.+)", re.IGNORECASE)
_SPAN: Final = re.compile(r"([0-9.,]*)\s*([A-Za-z]+)\s*")


@dataclass(frozen=True)
class Rate:
    """A count for each period, as a rule file states it."""

    count: Fraction
    period_us: int
    months: int = 0  # This is 0 unless the period was written in months or years.


def number(text: str) -> Fraction:
    text = text.strip()
    if len(text) <= _MAX_TEXT:
        if _DOTTED.fullmatch(text):
            raise ValueError(
                f"{quoted(text)} could mean thousands or a fraction; write {text.replace('.', '')}"
                ", or a fraction without exactly three decimals"
            )
        if grouped := _GROUPED.fullmatch(text):
            return Fraction(text.replace(grouped[1], ""))
        if _DECIMAL.fullmatch(text):
            return Fraction(text)
    raise ValueError(f"{quoted(text)} is not a number such as 100, 10,000 or 1.5")


def whole_number(text: str, most: int = MAX_COUNT) -> int:
    value = number(text)
    if value.denominator != 1 or value > most:
        raise ValueError(f"{quoted(text)} must be a whole number from 0 to {most:,}")
    return int(value)


def amount(text: str) -> Fraction:
    """Read a count that may have decimals."""
    if (value := number(text)) > MAX_COUNT:
        raise ValueError(f"{quoted(text)} must be from 0 to {MAX_COUNT:,}")
    return value


def day_of_month(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,2}", text.strip()) and 1 <= int(text) <= 31):
        raise ValueError(f"{quoted(text)} is not a day of the month, from 1 to 31")
    return int(text)


def statuses(text: str) -> range:
    """Read `404` or `4xx`."""
    if not (found := re.fullmatch("([1-5])([0-9]{2}|xx)", text.strip().lower())):
        raise ValueError(
            f"{quoted(text)} is not a status such as 404 or 4xx; write several as [a, b]"
        )
    first = int(found[0].replace("x", "0"))
    return range(first, first + (100 if found[2] == "xx" else 1))


def duration_us(text: str) -> int:
    """Read a duration such as `15m`, `1h30m`, `10 seconds` or a bare unit."""
    text = text.strip()
    total, at = Fraction(0), 0
    while at < len(text) <= _MAX_TEXT and (span := _SPAN.match(text, at)):
        if span[2] == "M":
            raise ValueError("`M` could mean minute or month; write the word")
        if span[2].lower() not in _SPELLINGS_US:
            raise ValueError(f"unknown unit {quoted(span[2])}; {suggest(span[2], _SHORT)}")
        if at and not span[1]:
            break
        total += number(span[1] or "1") * _SPELLINGS_US[span[2].lower()]
        at = span.end()
    if at < len(text) or not text:
        raise ValueError(f"{quoted(text)} is not a duration with a unit, such as 30s or 15m")
    if total % 1000 or not 0 < total <= MAX_PERIOD_US:
        raise ValueError(f"{quoted(text)} must be whole milliseconds, from 1 ms to 5 years")
    return int(total)


def rate(text: str) -> Rate:
    """Read a rate such as `100/m`, `20/10s`, `1r/s` or `5 per minute`."""
    parts = _RATE.fullmatch(text.strip()) if len(text) <= _MAX_TEXT else None
    if not parts:
        hint = "; inside { }, quote a rate that has a comma" if text.isdecimal() else ""
        raise ValueError(
            f"{quoted(text)} is not a rate such as 100/m, 20/10s or 5 per minute" + hint
        )
    count, period_us = number(parts[1]), duration_us(parts[2])
    if count.numerator > MAX_COUNT:
        raise ValueError(f"{quoted(text)} has a count above {MAX_COUNT:,}, or too many digits")
    return Rate(count, period_us, _months(parts[2], period_us))


def _months(period: str, period_us: int) -> int:
    """Return a period's months, or 0 unless it is written as whole months or years."""
    span = _SPAN.fullmatch(period)
    if not span:
        return 0
    unit_us = _SPELLINGS_US[span[2].lower()]
    units, rest = divmod(period_us, unit_us)
    return 0 if rest else units * _MONTHS_IN.get(unit_us, 0)


def share(text: str) -> Fraction:
    digits, percent, rest = text.strip().partition("%")
    if not percent or rest or not 0 < (value := number(digits)) <= 100:
        raise ValueError(f"{quoted(text)} is not a percentage such as 20%")
    return value / 100
