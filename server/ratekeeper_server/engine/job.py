"""A request's charges on their way to Redis, and the two ends of that way."""

from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import Any, Final, Protocol, final

from ratekeeper_server.charges import RELEASE, Charges, Outcome
from ratekeeper_server.model import SECOND_US
from ratekeeper_server.store.leases import claim_charges

UNROUTED: Final = -1
PATIENCE: Final = 0.8  # After this share of a caller's timeout, we answer without Redis.


class Listener(Protocol):
    """Hears each of its jobs' results, exactly once."""

    def decided(self, job: "Job", outcomes: list[Outcome]) -> None:
        """Take the outcomes. From here on, the job's claims are the listener's to release."""

    def failed(self, job: "Job", reason: str) -> None:
        """Learn that there is no verdict. The charges may or may not have been made."""


class Backend(Protocol):
    """Makes jobs' charges: one Redis, or a cluster."""

    @property
    def submit(self) -> Callable[["Job"], None]: ...


@final
class Job:
    """One request's charges. Its plan's kind says what becomes of it when Redis fails."""

    __slots__ = (
        "charges",
        "claims",
        "context",
        "deadline",
        "decided_us",
        "lease_us",
        "listener",
        "max_delay_us",
        "route",
        "submitted",
        "taken_us",
    )

    decided_us: int  # One Redis made all its charges then, unless `taken_us` says otherwise.

    def __init__(
        self,
        charges: Charges,
        listener: Listener | None = None,
        context: Any = None,
        timeout: float = inf,
        lease_us: int = 60 * SECOND_US,
        max_delay_us: float = inf,
    ) -> None:
        self.charges = charges
        self.listener = listener  # It is None when nobody waits for the result, or no longer does.
        self.context = context  # It belongs to the listener.
        self.submitted = now = monotonic()
        self.deadline = now + timeout * PATIENCE
        self.lease_us = lease_us
        self.max_delay_us = max_delay_us
        # By Redis's clock, each charge was made at, or undoes what was taken at, one of these.
        self.taken_us: Sequence[int] = ()
        self.route = UNROUTED  # On a cluster, this says its hash tag and how it must be sent.
        self.claims: list[bytes] | None = None

    def time_of(self, position: int) -> int:
        """Return when a charge was made, by its shard's clock."""
        return self.taken_us[position] if self.taken_us else self.decided_us

    def detached(self) -> "Job":
        """Return the same work without a deadline, and without all that refers to the caller."""
        job = Job(self.charges)
        job.taken_us, job.route = self.taken_us, self.route
        return job

    def fail(self, reason: str) -> None:
        if listener := self.listener:
            self.listener = None
            listener.failed(self, reason)


def release_claims(backend: Backend, claims: list[bytes] | None) -> None:
    """Free some slots, with nobody waiting for that."""
    if claims:
        backend.submit(Job(claim_charges(claims, RELEASE)))
