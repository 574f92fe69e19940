"""What callers asked, and what they were told."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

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
    is_degraded: bool = False
    caller: int = 0  # This is the number of the load's caller that made it.

    @property
    def missed_redis(self) -> bool:
        return self.has_failed or self.is_degraded

    @property
    def has_failed(self) -> bool:
        return self.outcome not in (ADMITTED, REFUSED)


class Exchange(Protocol):
    """A request and its reply, as a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def sent(self) -> float: ...
    @property
    def ended(self) -> float: ...


@dataclass(frozen=True)
class Period:
    start: float
    end: float

    def touches(self, call: Exchange) -> bool:
        return call.sent <= self.end and call.ended >= self.start


def save(calls: Iterable[Exchange], path: Path) -> None:
    path.write_text("".join(json.dumps(asdict(call)) + "\n" for call in calls))
