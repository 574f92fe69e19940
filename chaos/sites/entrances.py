"""The ways into the application, and what each promises."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entrance:
    """A gateway's example in `examples/`, or one of the Python clients."""

    name: str
    is_client: bool = False  # A client settles costs, and never sends a check twice.
    takes_slots: bool = True
    fails_open: bool = True
    has_failover: bool = True  # Otherwise it knows the first instance only.
    speaks_http2: bool = False


ENTRANCES = [
    Entrance("envoy", speaks_http2=True),
    Entrance("nginx"),
    Entrance("haproxy"),
    Entrance("caddy", takes_slots=False),
    Entrance("traefik", takes_slots=False, fails_open=False, has_failover=False),
    Entrance("AsyncClient", is_client=True),
    Entrance("Client", is_client=True),
]
