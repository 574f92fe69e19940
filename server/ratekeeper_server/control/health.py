"""The one judgement of health. The dashboard polls it, and `doctor` adds slower examinations."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from ratekeeper_server.control.findings import Finding
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.control.instances import Instance, Report
from ratekeeper_server.control.memory import Memory, fullest
from ratekeeper_server.control.symptoms import symptoms
from ratekeeper_server.control.trial import Trial
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

LOOK_SECONDS: Final = 2.0  # The page gives up on an answer after 5.


class Judgement(NamedTuple):
    """The findings, and the instances that they are about."""

    findings: list[Finding]
    instances: list[Instance]
    memory: Memory | None  # This is the fullest server's, if Redis answers.


@dataclass
class Examiner:
    """Judges by a trial decision, and by what the instances report."""

    store: Store
    fleet: Fleet
    trial: Trial
    own_state: Callable[[], Report] | None = None  # The asked worker needs no Redis to tell this.

    async def judge(self, tried: Finding, minute: list[Report]) -> Judgement:
        """Return the judgement, given the trial's result and the last minute's reports."""
        instances = self.fleet.instances(minute, self.own_state() if self.own_state else None)
        memory = None
        if tried.level == "ok":
            with suppress(StoreError):
                memory = await fullest(self.store)
        found = symptoms(instances, memory)
        # An instance that is cut off for the same cause says all that the trial would.
        is_repeated = any(each.flag == tried.flag for each in found if tried.flag)
        return Judgement(found if is_repeated else [tried, *found], instances, memory)

    async def overview(self, since: float) -> dict[str, Any]:
        """Return what the dashboard shows. Its trial only looks, so watching leaves no keys."""
        tried = await self.trial.run(0, LOOK_SECONDS)
        traffic, minute = await self.fleet.traffic(since)
        findings, instances, memory = await self.judge(tried, minute)
        # `doctor` has this warning already, from its examination of each server.
        if memory and (crowding := memory.crowding()):
            findings.append(crowding)
        wrong = [each for each in findings if each.level != "ok"]
        wrong.sort(key=lambda each: each.level != "problem")
        return traffic | {
            "findings": [each._asdict() for each in wrong],
            "instances": [vars(each) for each in instances],
        }
