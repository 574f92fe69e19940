"""Checks, inspects and resets a caller's counts."""

import asyncio
import os
from contextlib import suppress
from typing import Any, Final

from ratekeeper_server.charges import BANNED, NEVER, OVER, UNJUDGED, Outcome
from ratekeeper_server.control import audit
from ratekeeper_server.control.awaited import Awaited
from ratekeeper_server.control.callers import Caller, NotFound
from ratekeeper_server.control.finder import Finder
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.control.targets import Target
from ratekeeper_server.limiter import Abilities, Limiter, Options, Request
from ratekeeper_server.limiter.override_record import Generation
from ratekeeper_server.limiter.override_table import RESET, OverrideTable
from ratekeeper_server.limiter.usage import usage, within_share
from ratekeeper_server.model import MAX_CHARGES, MAX_COST, Algorithm, Limit, join
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.wording.description import is_paced, settings_of, terms_text
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.link import StoreError

_OPERATOR: Final = Abilities(can_release=False, can_report=False, can_wait=True)
_DEGRADED: Final = (
    "this answer is degraded: Redis is away or has no room for this caller, so what is left is "
    "at most this instance's share of the limit; `doctor` says why"
)
_UNKNOWN: Final[Outcome] = UNJUDGED, 0, 0, 0, 0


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


def _count_unknown(target: Target) -> str:
    return (
        f"the count of {target.caller} in {target.limit.label} cannot be found from its mask until "
        "it is next refused; give the real value"
    )


class Counters:
    """The operations on counts that the admin port offers."""

    def __init__(
        self,
        rules: LiveRules,
        limiter: Limiter,
        store: Store,
        table: OverrideTable,
        finder: Finder,
        fleet: Fleet,
    ) -> None:
        self._finder, self._catalog, self._fleet = finder, finder.catalog, fleet
        self._rules, self._limiter, self._store, self._table = rules, limiter, store, table

    async def check(self, asked: Check) -> dict[str, Any]:
        if not 0 <= asked.cost <= MAX_COST:
            raise ValueError(f"a cost is from 0 to {MAX_COST}")
        await self._finder.refresh()
        asked.rules(self._rules.current)  # It words the error for an unknown domain.
        awaited = Awaited()
        request = Request(_OPERATOR, awaited, asked.domain.encode(), asked.pairs, cost=asked.cost)
        request.options = Options(is_look=not asked.cost)
        self._limiter.check(request)
        verdict = await awaited.verdict
        plan, subjects, _ = verdict.charges
        targets = list(map(self._finder.target, zip(plan.limits, subjects, strict=True)))
        await self._finder.note(targets)
        limits = [
            self._state(each, each.limit, outcome, verdict.degraded)
            for each, outcome in zip(targets, verdict.outcomes, strict=False)
        ]
        is_blocked = any(each["override"] == "block" for each in limits)
        return {
            "allowed": verdict.allowed,
            "reason": "blocked" if is_blocked else verdict.reason.name.lower(),
            "limit": verdict.limit and verdict.limit.label,
            "retry_after": verdict.retry_us / 1e6,
            "delay": verdict.delay_us / 1e6,
            "limits": limits,
            "degraded": verdict.degraded,
            "warnings": self._warnings(asked, [], verdict.degraded),
        }

    async def inspect(self, asked: Caller) -> dict[str, Any]:
        await self._finder.refresh()
        targets, states = await self._finder.own_and_shared(asked), []
        for at in range(0, len(targets), MAX_CHARGES):
            states += await asyncio.gather(*map(self._look, targets[at : at + MAX_CHARGES]))
        await self._finder.note(targets)
        access, degraded = self._catalog.access(asked), any(each["degraded"] for each in states)
        for target, state in zip(targets, states, strict=True):
            # A check that brings its own limit does not meet the access list.
            state.update(own=target.is_own, access=None if target.limit.source else access)
        warnings = self._warnings(asked, targets, degraded)
        return {"limits": states, "access": access, "degraded": degraded, "warnings": warnings}

    def _warnings(self, asked: Caller, targets: list[Target], degraded: bool) -> list[str]:
        found = self._catalog.slips(asked)
        found += [_count_unknown(each) for each in targets if not each.counter]
        return found + [_DEGRADED] * degraded

    async def _look(self, target: Target) -> dict[str, Any]:
        """Look at one bucket alone, since a request cannot read one key under several terms."""
        awaited = Awaited()
        self._limiter.inspect([target.bucket], awaited)
        verdict = await awaited.verdict
        [limit], [outcome] = verdict.charges[0].limits, verdict.outcomes
        state = self._state(
            target, limit, outcome if target.counter else _UNKNOWN, verdict.degraded
        )
        if verdict.degraded and state["size"] is not None:
            share = within_share(usage(limit, outcome), limit, self._fleet.instance_count)
            state.update(size=share.limit, remaining=share.remaining)
        return state

    def _state(
        self, target: Target, limit: Limit, outcome: Outcome, degraded: bool
    ) -> dict[str, Any]:
        """Describe a bucket, given its limit with any override."""
        flags, left, wait_us, reset_us, _ = outcome
        amounts, settings = usage(limit, outcome), settings_of(limit)
        written = self._catalog.find(limit.domain, limit.label) or limit
        override = limit.override or None
        is_banned = flags & BANNED and override != "block"
        has_terms = override not in ("exempt", "block")
        is_counted = override != "exempt" and not flags & UNJUDGED
        has_size = is_counted and not is_paced(limit)
        has_slots = limit.algorithm is Algorithm.semaphore and is_counted
        settings = settings if has_terms else settings_of(target.limit)
        return {
            "limit": limit.label,
            "caller": target.caller,
            "terms": terms_text(limit) if has_terms else override,
            **{name: settings.get(name) for name in ("rate", "burst", "concurrency")},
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
            "degraded": degraded,
        }

    async def reset(self, asked: Reset, by: str) -> dict[str, Any]:
        await self._finder.refresh()
        if asked.everyone:
            return await self._reset_limit(asked, by)
        targets = await self._finder.own(asked)
        if not any(each.counter for each in targets):
            raise NotFound(_count_unknown(targets[0]))
        done = {}  # An inline limit with several terms has the same bucket for each.
        for each in targets:
            if each.counter:
                await self._clear(each)
                if each.override not in done:
                    audit.record(by, f"reset {each.caller} in {'/'.join(each.limit.full_name)}")
                    done[each.override] = {"limit": each.limit.label, "caller": each.caller}
        await self._finder.note(targets)
        return {"limits": list(done.values()), "warnings": self._warnings(asked, targets, False)}

    async def _clear(self, target: Target) -> None:
        limit, keys = target.limit, self._store.script.keys
        key = target.key(keys)
        layers = [key + ending for ending in sorted(self._table.layers(limit, target.override))]
        for each in *layers, keys.ban(limit, key):
            await self._store.call(keys.tag(key), "UNLINK", each)
        with suppress(StoreError):  # A user without that right has still cleared the count.
            await self._fleet.announce_reset(limit.full_name, key)

    async def _reset_limit(self, asked: Reset, by: str) -> dict[str, Any]:
        """Move a limit to new keys. The old ones expire, so Redis need not search for them."""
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
        return {"limits": done, "warnings": []}
