"""A request's charges on their way to Redis, and the two ends of that way."""

import asyncio
from collections.abc import Callable, Sequence
from enum import IntEnum
from math import inf
from time import monotonic
from typing import Any, Final, Protocol, final

from ratekeeper_server.charges import NO_CHARGES, RELEASE, Charges, Outcome
from ratekeeper_server.model import SECOND_US
from ratekeeper_server.store.leases import claim_charges, is_on_standby

UNROUTED: Final = -1
PATIENCE: Final = 0.8  # After this share of a caller's timeout, we answer without Redis.


class Listener(Protocol):
    """Hears each of its jobs' results, exactly once."""

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        """Take the outcomes. From here on, the job's claims are the listener's to release."""

    def failed(self, job: Job, reason: str) -> None:
        """Learn that there is no verdict. The charges may or may not have been made."""


class Standing(IntEnum):
    """Says who has judged a job. Of a request's parts, the highest stands for all."""

    SHARED = 0
    SHARED_ONLY = 1  # Its caller would rather have no verdict than the standby's.
    OVERFLOW = 2  # The standby has judged the callers that Redis had no room for.
    LOCAL = 3  # Redis gave no verdict, and the standby has judged any `local` limits.
    UNJUDGED = 4  # The standby gave none either.


_SHARED: Final = Standing.SHARED  # Reading an enum's member is slow.


class Fallback(Protocol):
    """The standby, as the engine needs it."""

    @property
    def backlog(self) -> int:
        """The requests that wait for it."""

    def judge(
        self,
        job: Job,
        positions: Sequence[int],
        is_outage: bool,
        done: Callable[[Sequence[Outcome] | None], None],
    ) -> None:
        """Judge some of a job's takes, add any claims to it, and give their outcomes or None."""

    def adjust(self, job: Job, positions: Sequence[int], is_unsent: bool = False) -> None:
        """Make some refunds or late charges there too. They may change what Redis is still owed."""

    def on_leases(self, job: Job) -> None:
        """Release or renew claims that a standby has granted."""


class Backend(Protocol):
    """Makes jobs' charges: one Redis, or a cluster."""

    fallback: Fallback | None

    @property
    def submit(self) -> Callable[[Job], None]: ...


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
        "standing",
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
        self.standing = _SHARED
        self.claims: list[bytes] | None = None

    def time_of(self, position: int) -> int:
        """Return when a charge was made, by its shard's clock."""
        return self.taken_us[position] if self.taken_us else self.decided_us

    def copy(self) -> Job:
        """Return the same request with the same deadline, but with no listener or claims."""
        job = Job(self.charges, None, self.context, inf, self.lease_us, self.max_delay_us)
        job.submitted, job.deadline = self.submitted, self.deadline
        return job

    def detached(self) -> Job:
        """Return the same work without a deadline, and without all that refers to the caller."""
        job = Job(self.charges)
        job.taken_us, job.route = self.taken_us, self.route
        return job

    def fail(self, reason: str) -> None:
        if listener := self.listener:
            self.listener = None
            listener.failed(self, reason)


def submit_claims(backend: Backend, claims: list[bytes], action: int, job: Job) -> None:
    """Release or renew claims where they were granted. `job` says who hears of it, and by when."""
    shared = [claim for claim in claims if not (backend.fallback and is_on_standby(claim))]
    if backend.fallback and len(shared) < len(claims):
        local = job.copy() if shared else job
        local.charges = claim_charges(list(filter(is_on_standby, claims)), action)
        backend.fallback.on_leases(local)
    if shared:
        job.charges = claim_charges(shared, action)
        backend.submit(job)


def release_claims(backend: Backend, claims: list[bytes] | None) -> None:
    """Free some slots, with nobody waiting for that."""
    if claims:
        submit_claims(backend, claims, RELEASE, Job(NO_CHARGES))


class _Awaited:
    """Completes the future that is its job's context."""

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        if not job.context.done():
            job.context.set_result(outcomes)

    def failed(self, job: Job, reason: str) -> None:
        self.decided(job, [])


async def outcomes_of(backend: Backend, charges: Charges) -> list[Outcome]:
    """Make some charges, and return their outcomes. There are none if that has failed."""
    future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
    backend.submit(Job(charges, _Awaited(), future))
    return await future
