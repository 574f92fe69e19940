"""A report's tables, for the terminal and the page alike."""

from typing import NamedTuple

from ratekeeper_server.replay.report import LimitReport
from ratekeeper_server.rules.wording.description import settings_text


class Table(NamedTuple):
    """A part of the report, which the terminal and the page both show."""

    header: list[str]
    rows: list[list[object]]


def limits_table(limits: list[LimitReport]) -> Table:
    return Table(
        ["limit", "settings", "requests", "refused", "callers", "of them refused", "spares 99.9%"],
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
    )


def refusals_text(limit: LimitReport) -> str:
    if not limit.refused:
        return "refused nobody"
    verb = "is in shadow, and would have refused" if limit.shadow else "refused"
    return f"{verb} {limit.refused:,}, from {limit.first_refused} to {limit.last_refused}"


def callers_table(limit: LimitReport) -> Table:
    return Table(
        ["caller", "refused", "first", "last"],
        [[c.caller, c.refused, c.first_refused, c.last_refused] for c in limit.most_refused],
    )
