"""`doctor`: the judgement of health, with the examinations that are too slow to poll."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from ratekeeper_server.charges import Charges
from ratekeeper_server.control.billing_days import BillingDays
from ratekeeper_server.control.findings import Finding, failure
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.control.health import Examiner
from ratekeeper_server.control.redis_checks import examine_redis
from ratekeeper_server.control.trial import Trial, trial_charges
from ratekeeper_server.engine import Engine, Job
from ratekeeper_server.limiter.listeners import Inspections
from ratekeeper_server.limiter.request import Replier
from ratekeeper_server.store.cancelling import cancel_all
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

TRIAL_SECONDS: Final = 5.0
REPORT_SECONDS: Final = 1.3  # Every instance reports within this time.


async def examine(
    examiner: Examiner, read_days: Callable[[], Awaitable[BillingDays]] | None = None
) -> list[dict[str, str]]:
    """Return all findings. Only a server has the rules that `read_days` needs."""
    findings = await examine_redis(examiner.store, examiner.fleet.channel)
    is_connected = findings[0].check != "connection"
    if is_connected or examiner.own_state:
        tried = await examiner.trial.run(1, TRIAL_SECONDS)
        await asyncio.sleep(REPORT_SECONDS)
        findings += (await examiner.judge(tried, await examiner.fleet.last_minute())).findings
    if is_connected and read_days:
        findings += await _examine_days(read_days)
    return [each.public() for each in findings]


async def examine_alone(store: Store) -> list[dict[str, str]]:
    """Return the findings that need no instance. An engine of our own makes the trial."""
    fleet, engine = Fleet(store), Engine(store)
    listening, deciding = asyncio.create_task(fleet.listen()), asyncio.create_task(engine.run())

    def submit(charges: Charges, replier: Replier, timeout: float) -> None:
        if deciding.done():  # The engine has found Redis unfit, and would never answer.
            return replier.fail(recent_failure())
        engine.submit(Job(charges, Inspections(), replier, timeout))

    def recent_failure() -> str:
        return str(deciding.exception()) if deciding.done() else engine.stats.recent_failure()

    try:
        trial = Trial(trial_charges(store.script), submit, recent_failure)
        return await examine(Examiner(store, fleet, trial))
    finally:
        await cancel_all([listening, deciding])
        await store.close()


async def _examine_days(read_days: Callable[[], Awaitable[BillingDays]]) -> list[Finding]:
    try:
        days = await read_days()
    except StoreError as error:
        return [failure("accounts", error)]
    fix = "give all the keys that share a counter one day; `account list` shows each key's"
    return [Finding("billing days", "warning", text, fix) for text in days.warnings()]
