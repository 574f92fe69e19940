"""How one worker finds things at this moment, for its reports and for the metrics."""

from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Final

from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.engine import Engine
from ratekeeper_server.model import LimitName
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.standby import Standby
from ratekeeper_server.xds.status import Status

VERSION: Final = version("ratekeeper")

# Reports are sent every second, so their lists and texts are cut to these sizes.
MOST_CLOSED: Final = 100
MOST_PROBLEMS: Final = 3
LONGEST_TEXT: Final = 500


@dataclass
class State:
    """Reads the condition of a worker's parts."""

    engine: Engine
    standby: Standby | None
    rules: LiveRules
    fleet: Fleet

    @property
    def is_standby_up(self) -> bool:
        return bool(self.standby and self.standby.is_up)

    @property
    def unsent(self) -> int:
        return self.standby.unsent_buckets if self.standby else 0

    def closed_limits(self) -> set[LimitName]:
        return self.engine.closed_limits()

    def _lacks_newest_by_xds(self) -> bool:
        if not self.rules.sources.is_by_xds:
            return False
        status = Status.read(self.rules.sources.paths[0])
        return bool(status.outage or status.rejection or not status.has_rules)

    def reported(self) -> dict[str, Any]:
        """Return the fields of a report from which health is judged."""
        problems = [each[:LONGEST_TEXT] for each in self.rules.problems[:MOST_PROBLEMS]]
        if more := len(self.rules.problems) - len(problems):
            problems.append(f"and {more:,} more")
        lacks_standby, sources = "", self.rules.sources
        if self.rules.current.needs_standby and not self.is_standby_up:
            lacks_standby = "down" if self.standby else "missing"
        return {
            "version": VERSION,
            "closed_here": sorted(self.engine.closed_limits(only_own=True))[:MOST_CLOSED],
            "redis_down": self.engine.is_down,
            "redis_error": self.engine.stats.recent_failure()[:LONGEST_TEXT],
            "reload_problems": problems,
            "lacks_standby": lacks_standby,
            "unsent": self.unsent,
            **({"xds": Status.read(sources.paths[0])._asdict()} if sources.is_by_xds else {}),
        }

    def gauges(self) -> dict[str, tuple[str, int]]:
        """Return the meaning and the value of each gauge, by its name."""
        return {
            "redis_up": ("Whether every shard answers", not self.engine.is_down),
            "standby_up": ("Whether this instance's standby answers", self.is_standby_up),
            "standby_needed": (
                "Whether a limit has on_failure: local",
                self.rules.current.needs_standby,
            ),
            "instances": (
                "The instances last heard of, among which the standbys divide a limit",
                self.fleet.instance_count,
            ),
            "closed_limits": (
                "Limits that make no new keys, because Redis is nearly full",
                len(self.closed_limits()),
            ),
            "rules_stale": (
                "Whether the newest rules are bad, or cannot be had from the control plane",
                bool(self.rules.problems) or self._lacks_newest_by_xds(),
            ),
        }
