"""Turns what the engine hears from Redis into the answers of the limiter."""

import asyncio
from functools import partial
from time import monotonic

from ratekeeper_server.charges import OVER, Outcome
from ratekeeper_server.engine import Backend, Job
from ratekeeper_server.engine.job import release_claims
from ratekeeper_server.limiter import receipts
from ratekeeper_server.limiter.request import Replier, Request
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.limiter.verdict import BY_POLICY, Verdict, sum_up, with_end_of_block
from ratekeeper_server.store.leases import lease_id, lease_ms


class Checks:
    """Answers checks. A job's context is its request."""

    def __init__(self, tally: Tally, backend: Backend) -> None:
        self._tally = tally
        self._backend = backend

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        request: Request = job.context
        self._tally.record(job.charges, outcomes)
        verdict = sum_up(job.charges, outcomes, request.rules)
        if (job.claims or request.options or verdict.delay_us) and verdict.allowed:
            self._grant(job, verdict, outcomes)
        else:
            request.replier.reply(verdict)

    def _grant(self, job: Job, verdict: Verdict, outcomes: list[Outcome]) -> None:
        """Answer a request that may get a lease or a receipt, or have to wait for its turn."""
        request: Request = job.context
        if job.claims:
            verdict.lease, verdict.lease_ms = lease_id(job.claims), lease_ms(job.claims)
        if request.options and request.options.stub:
            verdict.receipt = receipts.write(request.options.stub, job.charges, outcomes)
        if verdict.delay_us and not request.abilities.can_wait:
            delay = min(verdict.delay_us / 1e6, job.deadline - monotonic())
            asyncio.get_running_loop().call_later(delay, self._send, job, verdict)
        else:
            self._send(job, verdict)

    def _send(self, job: Job, verdict: Verdict) -> None:
        """Reply, and free the slots of a lease that nobody learns of."""
        replier: Replier = job.context.replier
        if not replier.reply(verdict):
            release_claims(self._backend, job.claims)
        elif job.claims:
            replier.if_unheard(partial(release_claims, self._backend, job.claims))

    def failed(self, job: Job, reason: str) -> None:
        request: Request = job.context
        if verdict := BY_POLICY.get(job.charges[0].on_failure):
            self._tally.events["degraded"] += 1
            request.replier.reply(verdict)
        else:
            self._tally.events["unavailable"] += 1
            request.replier.fail(reason)


class FollowUps:
    """Answers releases, renewals and settlements. A job's context is its replier."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        self._tally.record(job.charges, outcomes)
        results = zip(job.charges[0].limits, outcomes, strict=True)
        verdict = Verdict()
        verdict.allowed = not any(each[0] & OVER and not limit.shadow for limit, each in results)
        job.context.reply(verdict)

    def failed(self, job: Job, reason: str) -> None:
        self._tally.events["unavailable"] += 1
        job.context.fail(reason)


class Inspections:
    """Answers operators' looks at buckets. A job's context is its replier."""

    def decided(self, job: Job, outcomes: list[Outcome]) -> None:
        outcomes = list(map(with_end_of_block, job.charges[0].limits, outcomes))
        job.context.reply(Verdict(charges=job.charges, outcomes=outcomes))

    def failed(self, job: Job, reason: str) -> None:
        job.context.fail(reason)
