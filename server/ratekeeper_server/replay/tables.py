"""A report's tables, for the terminal and the page alike."""

from typing import Final, NamedTuple

from ratekeeper_server.replay.report import LimitReport, Report
from ratekeeper_server.rules.wording.description import settings_text

_SPARING: Final = "enough for 99.9%"
_SPARING_NOTE: Final = (
    f'"{_SPARING}" is the rate that 99.9% of a limit\'s callers stayed within. The busiest one in a'
    " thousand may still be refused at it; compare their peaks."
)
_PEAK_NOTE: Final = '"peak" is the most that a caller asked for within one period of the limit.'


class Table(NamedTuple):
    """A part of the report, which the terminal and the page both show."""

    header: list[str]
    rows: list[list[object]]
    notes: list[str]  # They say what a column means, and whether rows were left out.


def limits_table(limits: list[LimitReport]) -> Table:
    return Table(
        ["limit", "settings", "requests", "refused", "callers", "of them refused", _SPARING],
        [
            [
                each.name + (f" (log lacks {', '.join(each.lacks)})" if each.lacks else ""),
                settings_text(each.settings),
                each.requests,
                each.refused,
                each.callers,
                each.callers_refused,
                each.sparing_text(),
            ]
            for each in limits
        ],
        [_SPARING_NOTE] * any(each.sparing_rate for each in limits)
        + [_PEAK_NOTE] * any(caller.peak_rate for each in limits for caller in each.most_refused),
    )


def refusals_text(limit: LimitReport) -> str:
    if not limit.refused:
        return "refused nobody"
    verb = "is in shadow, and would have refused" if limit.shadow else "refused"
    return f"{verb} {limit.refused:,}, from {limit.first_refused} to {limit.last_refused}"


def callers_table(limit: LimitReport) -> Table:
    return Table(
        ["caller", "refused", "peak", "first", "last"],
        [
            [c.caller, c.refused, c.peak_rate, c.first_refused, c.last_refused]
            for c in limit.most_refused
        ],
        _cut_notes(len(limit.most_refused), limit.callers_refused, "refused callers"),
    )


def denied_table(report: Report) -> Table:
    return Table(
        ["address", "denied", "first", "last"],
        [[c.caller, c.refused, c.first_refused, c.last_refused] for c in report.most_denied],
        _cut_notes(len(report.most_denied), report.addresses_denied, "denied addresses"),
    )


def _cut_notes(shown: int, total: int, what: str) -> list[str]:
    return [f"Showing {shown:,} of {total:,} {what}; --top shows more."] if shown < total else []
