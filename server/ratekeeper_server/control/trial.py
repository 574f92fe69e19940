"""Tries what a request does, on every shard, with keys that belong to no caller."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from ratekeeper_server.charges import TAKE, TRIAL, Charges
from ratekeeper_server.control.awaited import Awaited
from ratekeeper_server.control.findings import Finding, failure
from ratekeeper_server.limiter.request import Replier
from ratekeeper_server.store.keys import TAGS
from ratekeeper_server.store.script import Script


def trial_charges(script: Script) -> list[Charges]:
    """Return a request for each hash tag. Each only looks, at a bucket of its own."""
    charge = TRIAL.limits[0], secrets.token_bytes(16), 0, TAKE
    return [(TRIAL, [script.moved_to(charge, tag)[1]], [0]) for tag in range(len(TAGS))]


@dataclass
class Trial:
    """Sends its requests together, as busy callers do: some servers fail only such a batch."""

    requests: list[Charges]
    submit: Callable[[Charges, Replier, float], None]
    recent_failure: Callable[[], str]  # A request is not told what Redis said, but the engine is.

    async def run(self, cost: int, timeout: float) -> Finding:
        """Return how the decisions went. At a cost of 0 they write nothing."""
        answers = [Awaited() for _ in self.requests]
        for (plan, subjects, _), answer in zip(self.requests, answers, strict=True):
            self.submit((plan, subjects, [cost]), answer, timeout)
        results = await asyncio.gather(*[each.verdict for each in answers], return_exceptions=True)
        errors = [each for each in results if isinstance(each, BaseException)]
        if not errors:
            return Finding("decision", "ok", "every shard made a trial decision")
        effect = f"{len(errors)} of {len(results)} trial decisions failed"
        return failure("decision", self.recent_failure() or errors[0], effect)
