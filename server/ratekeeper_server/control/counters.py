"""Checks, inspects and resets a caller's counts."""

import os
from typing import Any

from ratekeeper_server.control import audit
from ratekeeper_server.control.callers import Caller, NotFound
from ratekeeper_server.control.override import Generation
from ratekeeper_server.control.override_table import RESET, OverrideTable
from ratekeeper_server.decision import DENIAL, decide
from ratekeeper_server.engine import Engine
from ratekeeper_server.model import (
    BANNED,
    MAX_COST,
    NEVER,
    OVER,
    TAKE,
    Algorithm,
    Charge,
    Limit,
    Outcome,
    join,
)
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.charges import Denied, Match, taking, without_slots
from ratekeeper_server.rules.wording.description import settings_of, settings_text
from ratekeeper_server.rules.wording.masking import caller_label
from ratekeeper_server.store.connection import Store


class Check(Caller):
    cost: int = 1


class Reset(Caller):
    everyone: bool = False


class Counters:
    def __init__(
        self, rules: LiveRules, engine: Engine, store: Store, table: OverrideTable
    ) -> None:
        self._rules, self._engine, self._store, self._table = rules, engine, store, table
        self._secret = store.script.keys.secret

    async def check(self, asked: Check) -> dict[str, Any]:
        if not 0 <= asked.cost <= MAX_COST:
            raise ValueError(f"a cost is from 0 to {MAX_COST}")
        try:
            matches = asked.rules(self._rules.current).matches(asked.pairs)
        except Denied:
            decision, limits = DENIAL, list[dict[str, Any]]()
        else:
            await self._table.refresh()
            charges = taking(matches, asked.cost, is_look=not asked.cost)
            charges = without_slots(charges, "")
            charges, outcomes, limits = await self._ask(charges, is_counted=True)
            decision = decide(charges, outcomes)
        is_blocked = any(each["override"] == "block" for each in limits)
        return {
            "allowed": decision.allowed,
            "reason": "blocked" if is_blocked else decision.reason.name.lower(),
            "limit": decision.limit and decision.limit.label,
            "retry_after": decision.retry_us / 1e6,
            "delay": decision.delay_us / 1e6,
            "limits": limits,
        }

    async def inspect(self, asked: Caller) -> dict[str, Any]:
        matches = self._own_and_shared(asked)
        await self._table.refresh()
        _, _, limits = await self._ask(taking(matches, 0, is_look=True), is_counted=False)
        return {"limits": limits}

    async def _ask(
        self, charges: list[Charge], is_counted: bool
    ) -> tuple[list[Charge], list[Outcome], list[dict[str, Any]]]:
        """The charges as overrides change them, their outcomes, and both in words."""
        written = [self._table.since_reset(limit) for limit, _, _, _ in charges]
        charges = self._table.apply(charges)
        outcomes = await self._engine.ask(charges, is_counted) if charges else []
        return charges, outcomes, list(map(self._state, written, charges, outcomes))

    def _own_and_shared(self, asked: Caller) -> list[Match]:
        rules = self._rules.current
        met = asked.rules(rules).matches(asked.pairs, may_deny=False)
        met = [each for each in met if asked.limit in (None, each[0].label, each[0].name)]
        try:
            own = asked.buckets(rules)
        except NotFound:
            if not met:
                raise
            own = []
        return list(
            {(limit.label, subject): (limit, subject) for limit, subject in own + met}.values()
        )

    def _state(self, written: Limit, charge: Charge, outcome: Outcome) -> dict[str, Any]:
        limit, subject, _, _ = charge
        flags, left, wait_us, reset_us = outcome
        override = None
        if limit is not written:
            override = "exempt" if limit.size == MAX_COST else "rate" if limit.size else "block"
        terms = override if override in ("exempt", "block") else settings_text(settings_of(limit))
        is_counted = override != "exempt"
        has_slots = limit.algorithm is Algorithm.semaphore and is_counted
        return {
            "limit": limit.label,
            "caller": caller_label(limit, subject, self._secret),
            "terms": terms,
            "remaining": left if is_counted else None,
            "size": limit.size if is_counted else None,
            "reset_after": reset_us / 1e6 if left < limit.size else 0.0,
            "retry_after": wait_us / 1e6 if flags & OVER and not flags & NEVER else None,
            "banned_for": wait_us / 1e6 if flags & BANNED else None,
            "slots_held": limit.size - left if has_slots and not flags & BANNED else None,
            "override": override,
            "shadow": written.shadow,
        }

    async def reset(self, asked: Reset, by: str) -> dict[str, Any]:
        if asked.everyone:
            return await self._reset_limit(asked, by)
        matches = asked.buckets(self._rules.current)
        await self._table.refresh()
        done = []
        for limit, subject in matches:
            charge = self._table.since_reset(limit), subject, 0, TAKE
            for key in self._store.script.keys_of(charge):
                await self._store.call(self._store.script.tag(charge), "UNLINK", key)
            caller = caller_label(limit, subject, self._secret)
            audit.record(by, f"reset {caller} in {limit.domain}/{limit.label}")
            done.append({"limit": limit.label, "caller": caller})
        return {"limits": done}

    async def _reset_limit(self, asked: Reset, by: str) -> dict[str, Any]:
        """It moves to new keys, and the old ones expire. So Redis has nothing to search."""
        if asked.limit is None or asked.attributes:
            raise ValueError("to reset everyone, name the limit and give no attributes")
        done = []
        for limit in asked.named_limits(self._rules.current):
            record = Generation(
                domain=limit.domain, limit=limit.label, generation=os.urandom(8).hex()
            )
            record_id = RESET + join(limit.domain.encode(), limit.label.encode()).hex().encode()
            await self._table.stored.write([(record_id, b"", record.model_dump_json().encode())])
            audit.record(by, f"reset everyone in {limit.domain}/{limit.label}")
            done.append({"limit": limit.label, "caller": "everyone"})
        await self._table.refresh()
        return {"limits": done}
