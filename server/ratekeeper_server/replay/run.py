"""A replay's three passes: match each line, decide in time order, and sum up by caller."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Final

from redis import RedisError

from ratekeeper_server.charges import OVER, REFUSED
from ratekeeper_server.limiter.tickets import by_response, may_clear
from ratekeeper_server.model import SECOND_US, Algorithm, Limit
from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.coverage import Coverage
from ratekeeper_server.replay.entry import Entry, Fields
from ratekeeper_server.replay.journal import Journal, Row
from ratekeeper_server.replay.judge import Judge, Step, throwaway_redis
from ratekeeper_server.replay.log import LogReader
from ratekeeper_server.replay.matching import ListMatcher, Matcher, TreeMatcher, field_name
from ratekeeper_server.replay.report import LimitReport, Report, Timeline
from ratekeeper_server.replay.summary import (
    add_callers,
    add_denied_addresses,
    add_refused_callers,
    timelines,
)
from ratekeeper_server.replay.times import time_text
from ratekeeper_server.rules.loader import Domain
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.matcher import NO_ACCOUNTS, Accounts, Denied, TooLarge
from ratekeeper_server.rules.wording.description import name_of, settings_of
from ratekeeper_server.store.connection import StoreUnfit
from ratekeeper_server.text import listing

_CHUNK: Final = 500  # This many lines are matched at a time.


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the `replay` command was told."""

    logs: Sequence[str]
    renames: Sequence[tuple[bytes, bytes]]  # Each has an attribute, and the log's field for it.
    descriptors: Sequence[str]
    max_delay_us: float
    max_bytes: int
    top: int
    show_values: bool
    mask_key: bytes
    with_timelines: bool
    progress: Callable[[str], None]
    accounts: Accounts = NO_ACCOUNTS


def replay(name: str, domain: Domain, options: Options) -> tuple[Report, list[Timeline]]:
    """Raises ReplayError."""
    try:
        with closing(Journal()) as journal:
            return _Replay(name, domain, options, journal).run()
    except sqlite3.Error as error:
        raise ReplayError(f"cannot sort the log: {error}; point TMPDIR at a larger disk") from None
    except (RedisError, StoreUnfit) as error:
        raise ReplayError(f"the throwaway Redis failed: {error}") from None


class _Replay:
    def __init__(self, name: str, domain: Domain, options: Options, journal: Journal) -> None:
        self._options, self._journal = options, journal
        renames = {field_name(key): field_name(field) for key, field in options.renames}
        time_field = renames.pop(b"time", b"").decode(errors="replace")
        self._matcher: Matcher
        if isinstance(domain, DescriptorTree):
            self._matcher = TreeMatcher(domain, renames, options.descriptors)
        elif options.descriptors:
            raise ReplayError("--descriptor is for rules with `descriptors`; for these, use --map")
        else:
            self._matcher = ListMatcher(domain, renames, options.accounts)
        self._reader = LogReader(self._matcher.wanted, time_field)
        self._rules = domain.limits
        self._positions = {limit.label: position for position, limit in enumerate(self._rules)}
        self._steps: list[Step] = []
        # Each limit and late action has the number of its rule, and that of its step.
        self._numbers: dict[tuple[Limit, int | None], tuple[int, int]] = {}
        self._report = Report(name)
        self._reports = [
            LimitReport(name_of(limit), settings_of(limit), limit.shadow, [])
            for limit in self._rules
        ]
        self._coverage = Coverage()
        self._untimed: Counter[str] = Counter()  # A concurrency limit's lines with no duration.
        self._span_us: list[int] = []
        self._has_fractions = False
        self._charge_count = 0

    def run(self) -> tuple[Report, list[Timeline]]:
        options, report = self._options, self._report
        entries = chain.from_iterable(map(self._reader.entries, options.logs))
        while chunk := list(islice(entries, _CHUNK)):
            self._match(chunk)
            options.progress(f"read {report.requests:,} requests")
        report.unreadable_reasons = list(self._reader.skipped.values())
        report.unreadable = sum(each.lines for each in report.unreadable_reasons)
        if not report.requests:
            why = "; ".join(f"{each.first}: {each.reason}" for each in report.unreadable_reasons)
            raise ReplayError(f"no line of the log could be read ({why or 'it is empty'})")
        report.start, report.end = map(time_text, self._span_us)

        self._decide()
        report.allowed = report.requests - report.refused

        options.progress("summing up")
        self._add_callers()
        lacking = self._matcher.lacking(self._coverage)
        for limit, each in zip(self._rules, self._reports, strict=True):
            each.lacking = lacking.get(limit.label, {})
            each.lacks = [name for name, count in each.lacking.items() if count == report.requests]
            if untimed := self._untimed[limit.label]:
                each.lacking["duration"] = untimed
                each.lacks += [] if each.requests else ["duration"]
        report.warnings = [*self._matcher.warnings(self._coverage), *self._warnings()]
        ranked = sorted(enumerate(self._reports), key=lambda e: (-e[1].refused, -e[1].requests))
        report.limits = [each for _, each in ranked]
        plots = timelines(self._journal, ranked, *self._span_us) if options.with_timelines else []
        return report, plots

    def _add_callers(self) -> None:
        journal, options, rules = self._journal, self._options, self._rules
        shown = [replace(each, show_values=True) for each in rules if options.show_values] or rules
        named = add_refused_callers(journal, shown, self._reports, options.top, options.mask_key)
        add_callers(journal, rules, self._reports, named)
        add_denied_addresses(journal, self._report, options.top)

    def _match(self, entries: list[Entry]) -> None:
        report, semaphore = self._report, Algorithm.semaphore
        rows: list[Row] = []
        turned_away, denials = [], []
        self._coverage.add([fields for _, _, fields in entries])
        for request, (time_us, duration_us, fields) in enumerate(entries, report.requests):
            try:
                plan, subjects, _ = self._matcher.charges(fields)
            except (Denied, TooLarge) as refusal:
                if isinstance(refusal, Denied):
                    assert isinstance(self._matcher, ListMatcher)
                    denials.append((time_us, self._matcher.client(fields)))
                report.too_large += isinstance(refusal, TooLarge)
                turned_away.append((time_us // SECOND_US, 0, 1))
                continue
            report.unmatched += not subjects
            lease_us = max(duration_us or 0, 1000)
            for limit, subject in zip(plan.limits, subjects, strict=True):
                if duration_us is None and limit.algorithm is semaphore:
                    self._untimed[limit.label] += 1
                    continue
                late = self._by_response(limit, plan.limits, fields) if plan.reporting else None
                late_cost, action = late or (0, None)
                rule, step = self._numbers.get((limit, action)) or self._number(limit, action)
                rows.append((time_us, request, rule, subject, lease_us, step, late_cost))
        report.requests += len(entries)
        report.refused += len(turned_away)
        report.denied += len(denials)
        self._charge_count += len(rows)
        times_us = [time_us for time_us, _, _ in entries]
        self._span_us = [min(times_us + self._span_us), max(times_us + self._span_us)]
        self._has_fractions = self._has_fractions or any(each % SECOND_US for each in times_us)
        seconds = Counter(each // SECOND_US for each in times_us)
        self._journal.add_charges(rows)
        self._journal.add_denials(denials)
        self._journal.add_totals([*((at, count, 0) for at, count in seconds.items()), *turned_away])

    def _by_response(
        self, limit: Limit, met: Sequence[Limit], fields: Fields
    ) -> tuple[int, int] | None:
        assert isinstance(self._matcher, ListMatcher)
        flags = bool(limit.counts), may_clear(limit, met)
        return by_response(limit, limit.price(1), *flags, *self._matcher.response(fields))

    def _number(self, limit: Limit, action: int | None) -> tuple[int, int]:
        numbers = self._numbers[limit, action] = self._positions[limit.label], len(self._steps)
        # A slot is held for as long as its request lasted, whatever the rule's lease.
        self._steps.append(Step(replace(limit, lease_us=0), action))
        return numbers

    def _decide(self) -> None:
        options, done = self._options, 0
        with throwaway_redis() as redis:
            judge = Judge(redis, self._steps, options.max_delay_us, options.max_bytes)
            for rows, outcomes in judge.decide(self._journal.in_time_order()):
                self._tally(rows, (outcome[0] for outcome in outcomes))
                done += len(rows)
                options.progress(f"decided {done / self._charge_count:.0%}")

    def _tally(self, rows: list[Row], all_flags: Iterable[int]) -> None:
        refusals: list[Row] = []
        refused: dict[int, int] = {}  # This has the second in which each refused request came.
        shadowed = set()
        for row, flags in zip(rows, all_flags, strict=False):
            if not flags & OVER:
                continue
            time_us, request, rule, *_ = row
            if flags & REFUSED:
                refused[request] = time_us // SECOND_US
            elif self._rules[rule].shadow:
                shadowed.add(request)
            else:
                continue  # This quota is spent, but another had room.
            refusals.append(row)
        # A request with repeated values may charge one limit several times.
        for _, rule in {row[1:3] for row in rows}:
            self._reports[rule].requests += 1
        for _, rule in {row[1:3] for row in refusals}:
            self._reports[rule].refused += 1
        self._report.refused += len(refused)
        self._report.shadow_refused += len(shadowed)
        self._journal.add_refusals(refusals)
        self._journal.add_totals((at, 0, count) for at, count in Counter(refused.values()).items())

    def _warnings(self) -> Iterable[str]:
        for each in self._report.unreadable_reasons:
            yield f"skipped {each.lines:,} of the lines, first {each.first}: {each.reason}"
        yield from self._coverage.warnings()
        if self._untimed:
            counts = [f"`{label}` for {count:,}" for label, count in sorted(self._untimed.items())]
            yield (
                f"left out {listing(counts)} of the requests: a concurrency limit needs each"
                " one's start and duration, as Envoy, HAProxy and ALB log them"
            )
        too_fine = [
            f"`{limit.label}`"
            for limit, each in zip(self._rules, self._reports, strict=True)
            if each.refused and limit.count * SECOND_US > limit.size * limit.period_us
        ]
        if too_fine and not self._has_fractions:
            yield (
                "the log has whole seconds, so each second's requests arrive at once. That"
                f" overstates the refusals of {listing(too_fine)}; log milliseconds"
            )
