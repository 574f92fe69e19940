"""Calendar boundaries, which Lua has no time zones to work out."""

import struct
from calendar import monthrange
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from ratekeeper_server.model import SECOND_US, Calendar


@lru_cache(maxsize=1024)
def boundaries(calendar: Calendar, hour: int) -> bytes:
    """Encode the windows' starts around an hour of Unix time. Redis's clock picks among them."""
    zone = ZoneInfo(calendar.zone)
    today = datetime.fromtimestamp(hour * 3600, zone).date()
    steps = range(-2, 5)
    if months := calendar.months:
        current = (today.year * 12 + today.month - 1) // months
        firsts = (divmod((current + step) * months, 12) for step in steps)
        days = [
            date(year, month + 1, min(calendar.day, monthrange(year, month + 1)[1]))
            for year, month in firsts
        ]
    else:
        first = today - timedelta(today.weekday() % calendar.days)
        days = [first + timedelta(step * calendar.days) for step in steps]
    starts = [datetime.combine(day, time(), zone).timestamp() * SECOND_US for day in days]
    return struct.pack(f"<{len(starts)}d", *starts)
