"""What callers asked, and what they were told."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

Key = tuple[str, str]
"""A limit's name, and the value that picks its bucket."""

ADMITTED, REFUSED = "ADMITTED", "REFUSED"
LATE = "DEADLINE_EXCEEDED"


@dataclass(frozen=True, slots=True)
class Call:
    keys: tuple[Key, ...]
    sent: float  # on the monotonic clock
    ended: float
    outcome: str  # ADMITTED, REFUSED, or the gRPC status of a call that got no verdict

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (ADMITTED, REFUSED)


@dataclass(frozen=True)
class Period:
    start: float
    end: float

    def touches(self, call: Call) -> bool:
        return call.sent <= self.end and call.ended >= self.start


def save(calls: Iterable[Call], path: Path) -> None:
    path.write_text("".join(json.dumps(asdict(call)) + "\n" for call in calls))
