"""Once a second, passes the tally on to the totals, the log and the other instances."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from heapq import nlargest
from operator import itemgetter
from typing import Any, Final, NoReturn

from ratekeeper_server import notices
from ratekeeper_server.control.fleet import Fleet
from ratekeeper_server.control.instances import FAILURES, SILENT_AFTER, Report
from ratekeeper_server.control.masks import Masks
from ratekeeper_server.control.traffic import MOST_CALLERS
from ratekeeper_server.engine.stats import Stats
from ratekeeper_server.limiter.tally import Tally
from ratekeeper_server.model import Algorithm, Limit
from ratekeeper_server.monitoring.limit_counts import LimitCounts
from ratekeeper_server.monitoring.refusal_log import RefusalLog
from ratekeeper_server.monitoring.totals import EXTRA_HITS, INLINE_NAME, RESULTS, UNSENT, Totals
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.values.addresses import UNKNOWN, address_text
from ratekeeper_server.rules.values.attributes import comes_from_end_user
from ratekeeper_server.rules.wording.masking import Shown, label_of, lacking
from ratekeeper_server.text import text_of

_EVENTS: Final = "unmatched", *FAILURES

type _Callers = Counter[tuple[str, str, Shown]]
"""Callers are counted by domain, limit and attributes. An access list has no limit's name."""


def _name(limit: Limit) -> tuple[str, str]:
    # Callers choose their own limits' names, so those cannot be labels.
    return (limit.domain, limit.label) if limit.label and not limit.source else INLINE_NAME


def _most[K](counts: dict[K, int]) -> list[tuple[K, int]]:
    return nlargest(MOST_CALLERS, counts.items(), itemgetter(1))


def _requests(events: Counter[str]) -> dict[str, int]:
    """Count each request once, by its answer, however many limits it met."""
    return {
        "allowed": events["passed"] + events["unmatched"] + events["let_in"],
        "refused": events["stopped"] + events["denied"] + events["too_large"],
        "failed": events["unavailable"] + events["shut_out"],
        # These are among the allowed and the refused.
        "shadow": events["shadowed"],
        "denied": events["denied"],
        "too_large": events["too_large"],
    }


class Reporter:
    """Reports one worker's decisions."""

    def __init__(
        self,
        tally: Tally,
        stats: Stats,
        totals: Totals,
        refusals: RefusalLog,
        fleet: Fleet,
        rules: LiveRules,
        state: Callable[[], dict[str, Any]],
        masks: Masks,
    ) -> None:
        self._tally, self._totals, self._refusals = tally, totals, refusals
        self._stats = stats
        self._fleet, self._rules, self._state, self._masks = fleet, rules, state, masks
        self._began = time.monotonic()
        self._borrowed: dict[int, int] = {}  # We have each other worker's reports up to this time.
        self._limits = LimitCounts()
        self._start_second()

    def _start_second(self) -> None:
        self._events: Counter[str] = Counter()
        self._refusal_count = 0
        self._callers: _Callers = Counter()
        self._shadowed: _Callers = Counter()
        self._denied: _Callers = Counter()

    def gather(self) -> None:
        """Bring the totals up to date."""
        taken, stats, own = self._tally.take(), self._stats.take(), self._totals.own
        events = (
            taken.events
            + stats.events
            + Counter(requests=taken.requests, unmatched=taken.unmatched)
            + Counter(passed=taken.passed, stopped=taken.stopped)
        )
        self._events += events
        own.update({("event", kind): count for kind, count in events.items()})
        for kind, histogram in ("latency", stats.latency), ("batch", stats.batches):
            own.update({(kind, index): count for index, count in enumerate(histogram.counts)})
            own.update({(kind, "sum"): histogram.sum})
        for limit, row in taken.rows.items():
            counts = row.allowed, row.near, row.refused, row.shadow, row.other, *row.hits
            if limit.algorithm is not Algorithm.receipt and any(counts):
                name = _name(limit)
                for column, count in zip(RESULTS + EXTRA_HITS, counts, strict=True):
                    if count:
                        own["limit", *name, column] += count
                self._limits.add(name, row)
                self._refusal_count += row.refused
        self._gather_callers(taken)

    def _gather_callers(self, taken: Tally) -> None:
        for (domain, address), count in _most(taken.denied):
            text = "" if address == UNKNOWN else address_text(address)
            self._denied[text_of(domain), "", (("client_ip", text),)] += count
        for (limit, subject), count in _most(taken.shadowed):
            self._shadowed[*limit.full_name, self._masks.shown(limit, subject)] += count
        for (limit, subject), count in _most(taken.refused):
            caller = self._masks.shown(limit, subject)
            self._callers[limit.domain, limit.label or "(inline)", caller] += count
            for attribute in lacking(limit, subject):
                notices.notice(
                    f"{limit.domain}/{limit.label} refused requests that lack {attribute}, which "
                    f"share one bucket; {self._remedy(limit, attribute)}"
                )

    def _remedy(self, limit: Limit, attribute: str) -> str:
        """Say how requests can get an attribute that they lack."""
        domain = self._rules.current.domains.get(limit.domain.encode())
        accounts = domain.accounts if isinstance(domain, LimitList) else None
        name = attribute.encode()
        if accounts and name != accounts.by and not comes_from_end_user(name):
            return (
                f"if it comes from accounts, their {text_of(accounts.by)} is unknown or its "
                "account lacks it, which `account set` mends for a real customer"
            )
        return "if they do have it, have the gateway or the client send it"

    def state(self) -> Report:
        """Return the part of a report that is about this moment, and not about its traffic."""
        return self._state() | {
            "uptime": round(time.monotonic() - self._began),
            "rules": self._rules.current.version,
            "notices": notices.recent(),
        }

    async def report(self, **more: Any) -> None:
        self.gather()
        state = self.state()
        self._totals.own[UNSENT] = state["unsent"]
        self._totals.share()
        events, refusals, callers = self._events, self._refusal_count, self._listed_callers()
        self._start_second()
        logged = callers["callers"][: self._refusals.second_ended(refusals, callers["callers"])]
        self._masks.reported([callers["attributes"][label] for _, _, label, _ in logged])
        report = {
            **state,
            "at": round(time.time()) - 1,
            **{kind: events[kind] for kind in _EVENTS},
            "requests": _requests(events),
            "limits": self._limits.take(),
            "waiting_limits": len(self._limits),
            **callers,
            **more,
        }
        if await self._fleet.publish(report):
            self._totals.unheard = []
        else:
            self._exchange(report)

    def _listed_callers(self) -> Report:
        """Return the fields of a report that name callers."""
        # The attributes stand apart, since the previous release reads rows of exactly four fields.
        fields: Report = {"attributes": {}}
        for field, counts in (
            ("callers", self._callers),
            ("shadow_callers", self._shadowed),
            ("denied_callers", self._denied),
        ):
            fields[field] = []
            for (domain, limit, who), count in _most(counts):
                label = label_of(who)[:500]
                fields[field].append((domain, limit, label, count))
                fields["attributes"][label] = who
        return fields

    def _exchange(self, report: Report) -> None:
        """Trade reports with the other workers, so that without Redis each knows its instance."""
        # Two are kept, since the workers write and read at the same moment of each second.
        own = report["worker"], report["at"], json.dumps(report).encode()
        self._totals.unheard = [*self._totals.unheard[-1:], own]
        self._totals.share()
        for worker, at, encoded in self._totals.unheard_of_others():
            if at > max(self._borrowed.get(worker, 0), report["at"] - SILENT_AFTER):
                self._borrowed[worker] = at
                self._fleet.keep(encoded)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(1.005 - time.time() % 1)
            await self.report()
