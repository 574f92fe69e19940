"""What all of one engine's shard queues share."""

from dataclasses import dataclass, field

from ratekeeper_server.engine.job import Fallback
from ratekeeper_server.engine.overload import Overload
from ratekeeper_server.engine.room import Company
from ratekeeper_server.engine.stats import Stats
from ratekeeper_server.store.connection import Store


@dataclass(frozen=True)
class Surroundings:
    """The standby's own engine has neither a fallback nor company."""

    store: Store
    fallback: Fallback | None
    company: Company | None  # Without it, Redis's memory is not watched.
    stats: Stats = field(default_factory=Stats)
    overload: Overload = field(default_factory=Overload)
