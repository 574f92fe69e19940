"""Fills in a report from the journal of a finished replay."""

from collections import Counter
from itertools import groupby
from operator import itemgetter
from typing import Final

from ratekeeper_server.model import SECOND_US, Algorithm, Limit
from ratekeeper_server.replay.journal import Journal
from ratekeeper_server.replay.peaks import peak_finder, sparing_peak
from ratekeeper_server.replay.report import Caller, LimitReport, Report, Timeline
from ratekeeper_server.replay.times import time_text
from ratekeeper_server.rules.wording.description import rate_text
from ratekeeper_server.rules.wording.masking import caller_label

_STEPS_S: Final = 1, 5, 10, 30, 60, 300, 600, 1800, 3600, 6 * 3600, 86_400, 7 * 86_400, 90 * 86_400
_MOST_STEPS: Final = 500
MOST_PLOTS: Final = 12

type Named = dict[tuple[int, bytes], Caller]
"""The callers that a report names are found by their rule and subject."""


def add_callers(
    journal: Journal, rules: list[Limit], reports: list[LimitReport], named: Named
) -> None:
    """Add each limit's number of callers and its sparing rate, and the named callers' peaks."""
    for rule, rows in groupby(journal.by_caller(), itemgetter(0)):
        limit, report = rules[rule], reports[rule]
        peak_of, time_of = peak_finder(limit), itemgetter(2)
        peaks: Counter[int] = Counter()
        for subject, own in groupby(rows, itemgetter(1)):
            peak = peak_of(map(time_of, own))
            peaks[peak] += 1
            if caller := named.get((rule, subject)):
                caller.peak_rate = _peak_text(limit, peak)
        report.callers = peaks.total()
        if limit.algorithm is Algorithm.semaphore or _has_varying_terms(limit):
            continue
        spared = sparing_peak(peaks)
        report.callers_not_spared = sum(count for peak, count in peaks.items() if peak > spared)
        count = spared * limit.price(1)
        report.sparing_rate = rate_text(limit, count)
        if limit.algorithm is Algorithm.leaky_bucket:
            report.sparing_burst = count // limit.unit - 1
        elif "burst" in report.settings:
            report.sparing_burst = count // limit.unit


def _has_varying_terms(limit: Limit) -> bool:
    """Return whether requests may differ in cost or rate, so their number suggests no limit."""
    return bool(limit.needs_report or limit.has_cases)


def _peak_text(limit: Limit, requests: int) -> str | None:
    if limit.algorithm is Algorithm.semaphore:
        return None
    if _has_varying_terms(limit):
        return rate_text(limit, requests * limit.unit).replace("/", " requests/")
    return rate_text(limit, requests * limit.price(1))


def add_refused_callers(
    journal: Journal, rules: list[Limit], reports: list[LimitReport], top: int, mask_key: bytes
) -> Named:
    """Count each limit's refused callers, and name and return the `top` most refused."""
    named: Named = {}
    for rule, rows in groupby(journal.refused_callers(), itemgetter(0)):
        report = reports[rule]
        span_us: tuple[int, ...] = ()
        for _, subject, refused, first_us, last_us in rows:
            report.callers_refused += 1
            span_us = min((first_us, *span_us)), max((last_us, *span_us))
            if len(report.most_refused) < top:
                label = caller_label(rules[rule], subject, mask_key)
                caller = Caller(label, refused, time_text(first_us), time_text(last_us))
                named[rule, subject] = caller
                report.most_refused.append(caller)
        report.first_refused, report.last_refused = map(time_text, span_us)
    return named


def add_denied_addresses(journal: Journal, report: Report, top: int) -> None:
    for address, denied, first_us, last_us in journal.denied_addresses():
        report.addresses_denied += 1
        if len(report.most_denied) < top:
            caller = Caller(address, denied, time_text(first_us), time_text(last_us))
            report.most_denied.append(caller)


def timelines(
    journal: Journal, ranked: list[tuple[int, LimitReport]], start_us: int, end_us: int
) -> list[Timeline]:
    """Return the timeline of all requests, and then those of the first few of these rules."""
    start_s, end_s = start_us // SECOND_US, end_us // SECOND_US
    step_s = next(each for each in _STEPS_S if (end_s - start_s) // each < _MOST_STEPS)
    first = start_s // step_s
    length = end_s // step_s - first + 1

    def empty(name: str | None) -> Timeline:
        return Timeline(name, first * step_s, step_s, [0] * length, [0] * length)

    whole = empty(None)
    for step, requests, refused in journal.totals(step_s):
        whole.requests[step - first], whole.refused[step - first] = requests, refused
    lines = {rule: empty(each.name) for rule, each in ranked[:MOST_PLOTS] if each.requests}
    for rule, step, count in journal.steps(False, list(lines), step_s):
        lines[rule].requests[step - first] = count
    for rule, step, count in journal.steps(True, list(lines), step_s):
        lines[rule].refused[step - first] = count
    return [whole, *lines.values()]
