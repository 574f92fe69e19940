"""What a replay found. `--json` prints this as it is."""

from dataclasses import dataclass, field

from ratekeeper_server.replay.log import Skipped


@dataclass
class Caller:
    """One caller's refusals in one limit, or by the access list."""

    caller: str
    refused: int
    first_refused: str
    last_refused: str
    peak_rate: str | None = None  # It is the most that the caller asked for within one period.


@dataclass
class LimitReport:
    """What one limit did in a replay."""

    name: str
    settings: dict[str, object]
    shadow: bool
    lacks: list[str]  # The limit needs these attributes, and no line has them.
    lacking: dict[str, int] = field(default_factory=dict)  # It counts the requests without each.
    requests: int = 0
    refused: int = 0  # For a shadow limit, this counts those that it would have refused.
    callers: int = 0
    callers_refused: int = 0
    first_refused: str | None = None
    last_refused: str | None = None
    sparing_rate: str | None = None  # This rate would be enough for 99.9% of callers.
    sparing_burst: int | None = None  # This burst goes with that rate.
    callers_not_spared: int = 0  # They asked for more than that rate.
    most_refused: list[Caller] = field(default_factory=list)

    def sparing_text(self) -> str | None:
        if self.sparing_rate is None:
            return None
        burst = "" if self.sparing_burst is None else f", burst {self.sparing_burst}"
        above = f" ({self.callers_not_spared:,} asked for more)" if self.callers_not_spared else ""
        return f"{self.sparing_rate}{burst}{above}"


@dataclass
class Timeline:
    """Requests and refusals in equal steps of time, for a plot."""

    name: str | None  # This is a limit's name, or None for all requests.
    start_s: int
    step_s: int
    requests: list[int]
    refused: list[int]


@dataclass
class Report:
    """What a replay found."""

    domain: str
    requests: int = 0
    allowed: int = 0
    # A request counts once, whether a limit, the access list or its size refused it.
    refused: int = 0
    denied: int = 0  # The access list refused these.
    addresses_denied: int = 0
    most_denied: list[Caller] = field(default_factory=list)
    too_large: int = 0
    shadow_refused: int = 0  # These were allowed only because a limit is in shadow.
    unmatched: int = 0  # These were exempt, or met no limit.
    unreadable: int = 0
    unreadable_reasons: list[Skipped] = field(default_factory=list)
    start: str = ""
    end: str = ""
    warnings: list[str] = field(default_factory=list)
    # The limit with the most refusals comes first.
    limits: list[LimitReport] = field(default_factory=list)

    def summary(self) -> list[str]:
        share = self.refused / self.requests
        others = {
            "of those denied by the access list": self.denied,
            "of those refused as too large": self.too_large,
            "more would be refused by limits in shadow": self.shadow_refused,
            "met no limit": self.unmatched,
            "lines could not be read": self.unreadable,
        }
        return [
            f"{self.refused:,} of {self.requests:,} requests would have been refused ({share:.2%})",
            f"from {self.start} to {self.end}",
            *(f"{count:,} {what}" for what, count in others.items() if count),
        ]
