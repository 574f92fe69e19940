"""How long the faults last, and what is demanded of the service."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    deadline: float  # of each call, in seconds
    recovery: float  # from the end of a fault to the last failed call
    open_breaker: float  # for 99% of the answers, once Redis is known to be down
    give_back_seconds: float  # on a cluster, from a refusal until it has taken nothing
    at_once: int  # scenarios
    options: tuple[str, ...]  # of the instances
    calls_around: int  # before and after a fault
    repeats: int  # of a brief fault
    outage_seconds: float
    pause_seconds: float
    standby_seconds: float  # Keys need this long without Redis to run over their shares.
    slots_moved: int
    keys_per_slot: int
    flood_keys: int
    flood_rate: int  # keys a second
    flood_memory_mb: int
    misuse_seconds: float
    sites_at_once: int
    visits_around: int  # before and after a fault
    site_outage_seconds: float
    client_timeout: float  # of the client in a site's application
    flood_requests: int  # through a site's entrance
    workers: int = 1  # of each instance

    @property
    def serve_options(self) -> tuple[str, ...]:
        return *self.options, "--workers", str(self.workers)


FULL = Form(
    deadline=0.5,
    recovery=2,
    open_breaker=0.02,
    give_back_seconds=0.2,
    at_once=1,
    options=(),
    calls_around=1000,
    repeats=10,
    outage_seconds=3,
    pause_seconds=30,
    standby_seconds=5,
    slots_moved=16,
    keys_per_slot=500,
    flood_keys=1_000_000,
    flood_rate=25_000,
    flood_memory_mb=32,
    misuse_seconds=5,
    sites_at_once=1,
    visits_around=300,
    site_outage_seconds=3,
    client_timeout=0.1,
    flood_requests=20_000,
)

# The same checks of counts. The times are loose, for a machine that is busy with other work.
SHORT = Form(
    deadline=10,
    recovery=20,
    open_breaker=10,
    give_back_seconds=3,
    at_once=2,
    options=("--redis-timeout", "5"),
    calls_around=100,
    repeats=2,
    outage_seconds=0.2,
    pause_seconds=1.5,
    standby_seconds=2.5,
    slots_moved=4,
    keys_per_slot=50,
    flood_keys=50_000,
    flood_rate=10_000,
    flood_memory_mb=5,
    misuse_seconds=0.5,
    sites_at_once=3,
    visits_around=100,
    site_outage_seconds=1,
    client_timeout=3,
    flood_requests=4000,
)
