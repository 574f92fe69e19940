"""Checks, inspects and resets a caller's counts."""

import asyncio
import os
from contextlib import suppress
from typing import Any, Final

from ratekeeper_server.charges import BANNED, NEVER, OVER, Outcome
from ratekeeper_server.control import audit
from ratekeeper_server.control.awaited import Awaited
from ratekeeper_server.control.callers import Caller
from ratekeeper_server.control.catalog import Catalog
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.limiter import Abilities, Limiter, Options, Request, Verdict
from ratekeeper_server.limiter.override_record import Generation
from ratekeeper_server.limiter.override_table import RESET, OverrideTable
from ratekeeper_server.limiter.usage import usage
from ratekeeper_server.model import MAX_CHARGES, MAX_COST, Algorithm, Limit, join
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.matcher import Bucket
from ratekeeper_server.rules.wording.description import is_paced, terms_text
from ratekeeper_server.rules.wording.masking import caller_label
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

_OPERATOR: Final = Abilities(can_release=False, can_report=False, can_wait=True)


class Check(Caller):
    """Asks for one request to be decided, and counted."""

    cost: int = 1


class Reset(Caller):
    """Asks for a caller's counts, or a whole limit's, to be cleared."""

    everyone: bool = False


def _kind_of_ban(limit: Limit) -> str:
    """Redis gives one wait for a ban and a pause, so only the limit's settings tell them apart."""
    kinds = {"banned": limit.block_us, "paused": limit.pausable}
    return " or ".join(kind for kind, is_possible in kinds.items() if is_possible)


class Counters:
    """The operations on counts that the admin port offers."""

    def __init__(
        self,
        rules: LiveRules,
        limiter: Limiter,
        store: Store,
        table: OverrideTable,
        catalog: Catalog,
        fleet: Fleet,
    ) -> None:
        self._catalog, self._fleet = catalog, fleet
        self._rules, self._limiter, self._store, self._table = rules, limiter, store, table
        self._secret = store.script.keys.secret

    async def check(self, asked: Check) -> dict[str, Any]:
        if not 0 <= asked.cost <= MAX_COST:
            raise ValueError(f"a cost is from 0 to {MAX_COST}")
        await self._table.refresh()
        asked.rules(self._rules.current)  # It words the error for an unknown domain.
        awaited = Awaited()
        request = Request(_OPERATOR, awaited, asked.domain.encode(), asked.pairs, cost=asked.cost)
        request.options = Options(is_look=not asked.cost)
        self._limiter.check(request)
        verdict = await awaited.verdict
        limits = self._states(verdict)
        is_blocked = any(each["override"] == "block" for each in limits)
        return {
            "allowed": verdict.allowed,
            "reason": "blocked" if is_blocked else verdict.reason.name.lower(),
            "limit": verdict.limit and verdict.limit.label,
            "retry_after": verdict.retry_us / 1e6,
            "delay": verdict.delay_us / 1e6,
            "limits": limits,
        }

    async def inspect(self, asked: Caller) -> dict[str, Any]:
        await self._catalog.refresh()
        buckets, states = self._catalog.own_and_shared(asked), []
        for at in range(0, len(buckets), MAX_CHARGES):
            for verdict in await asyncio.gather(*map(self._look, buckets[at : at + MAX_CHARGES])):
                states += self._states(verdict)
        return {"limits": states}

    def _look(self, bucket: Bucket) -> asyncio.Future[Verdict]:
        """Each bucket is a request of its own, since one cannot read a key under several terms."""
        awaited = Awaited()
        self._limiter.inspect([bucket], awaited)
        return awaited.verdict

    def _states(self, verdict: Verdict) -> list[dict[str, Any]]:
        plan, subjects, _ = verdict.charges
        return list(map(self._state, plan.limits, subjects, verdict.outcomes))

    def _state(self, limit: Limit, subject: bytes, outcome: Outcome) -> dict[str, Any]:
        flags, left, wait_us, reset_us, _ = outcome
        amounts = usage(limit, outcome)
        written = self._catalog.find(limit.domain, limit.label) or limit
        override = limit.override or None
        is_banned = flags & BANNED and override != "block"
        terms = override if override in ("exempt", "block") else terms_text(limit)
        is_counted = override != "exempt"
        has_size = is_counted and not is_paced(limit)
        has_slots = limit.algorithm is Algorithm.semaphore and is_counted
        return {
            "limit": limit.label,
            "caller": caller_label(limit, subject, self._secret),
            "terms": terms,
            "used": amounts.used if is_counted else None,
            "remaining": amounts.remaining if has_size else None,
            "size": amounts.limit if has_size else None,
            "reset_after": reset_us / 1e6 if left < limit.size else 0.0,
            "retry_after": wait_us / 1e6 if flags & OVER and not flags & NEVER else None,
            "banned_for": wait_us / 1e6 if is_banned else None,
            "banned_as": _kind_of_ban(limit) if is_banned else None,
            "slots_held": limit.size - left if has_slots and not flags & BANNED else None,
            "override": override,
            "shadow": written.shadow,
        }

    async def reset(self, asked: Reset, by: str) -> dict[str, Any]:
        await self._catalog.refresh()
        if asked.everyone:
            return await self._reset_limit(asked, by)
        done = {}  # An inline limit with several terms has the same bucket for each.
        for limit, subject in self._catalog.buckets(asked):
            keys = self._store.script.keys
            key = keys.counter(self._table.since_reset(limit), subject)
            layers = [key + ending for ending in sorted(self._table.layers(limit, subject))]
            for each in *layers, keys.ban(limit, key):
                await self._store.call(keys.tag(key), "UNLINK", each)
            with suppress(StoreError):  # A user without that right has still cleared the count.
                await self._fleet.announce_reset(limit.full_name, key)
            if (limit.label, subject) not in done:
                caller = caller_label(limit, subject, self._secret)
                audit.record(by, f"reset {caller} in {limit.domain}/{limit.label}")
                done[limit.label, subject] = {"limit": limit.label, "caller": caller}
        return {"limits": list(done.values())}

    async def _reset_limit(self, asked: Reset, by: str) -> dict[str, Any]:
        """It moves to new keys, and the old ones expire. So Redis has nothing to search."""
        if asked.limit is None or asked.attributes:
            raise ValueError("to reset everyone, name the limit and give no attributes")
        done = []
        for limit in self._catalog.named_limits(asked):
            record = Generation(
                domain=limit.domain, limit=limit.label, generation=os.urandom(8).hex()
            )
            record_id = RESET + join(limit.domain.encode(), limit.label.encode()).hex().encode()
            await self._table.stored.write([(record_id, b"", record.model_dump_json().encode())])
            audit.record(by, f"reset everyone in {limit.domain}/{limit.label}")
            done.append({"limit": limit.label, "caller": "everyone"})
        await self._table.refresh()
        return {"limits": done}
