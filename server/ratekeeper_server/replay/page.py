"""A report as one HTML file that loads nothing."""

import base64
import hashlib
import html
import json
from dataclasses import asdict
from importlib.resources import files
from string import Template

from ratekeeper_server.replay.report import Report, Timeline
from ratekeeper_server.replay.summary import MOST_PLOTS
from ratekeeper_server.replay.tables import (
    Table,
    callers_table,
    denied_table,
    limits_table,
    refusals_text,
)
from ratekeeper_server.text import printable


def render(report: Report, timelines: list[Timeline]) -> str:
    plots = {each.name: _plot(each) for each in timelines}
    headline, *facts = report.summary()
    script = "\n".join(map(_resource, ("vendor/uplot/uPlot.iife.min.js", "replay/page.js")))
    used = [each for each in report.limits if each.requests or each.lacks]
    if idle := len(report.limits) - len(used):
        facts.append(f"{idle:,} of the limits met no request")
    if any(each.requests and each.name not in plots for each in used):
        facts.append(f"only the {MOST_PLOTS} limits that refused most have a plot")
    denials = _section("Access list", f"denied {report.denied:,}", _table(denied_table(report)))
    return Template(_resource("replay/page.html")).substitute(
        domain=_text(report.domain),
        headline=_text(headline),
        facts=_text(" · ".join(facts)),
        warnings="".join(f'<p class="warning">{_text(each)}</p>' for each in report.warnings),
        plot=plots[None],
        limits=_table(limits_table(used)),
        denials=denials if report.denied else "",
        sections="".join(
            _section(
                each.name,
                refusals_text(each),
                plots.get(each.name, "") + _table(callers_table(each)),
            )
            for each in used
            if each.refused or each.name in plots
        ),
        plot_style=_resource("vendor/uplot/uPlot.min.css"),
        plot_licence=_resource("vendor/uplot/LICENSE"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _resource(path: str) -> str:
    return files("ratekeeper_server").joinpath(path).read_text("utf-8")


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _section(title: str, summary: str, body_html: str) -> str:
    return f"<section><h2>{_text(title)}</h2><p>{_text(summary)}</p>{body_html}</section>"


def _plot(timeline: Timeline) -> str:
    return f'<div class="plot" data-timeline="{html.escape(json.dumps(asdict(timeline)))}"></div>'


def _table(table: Table) -> str:
    notes = "".join(f'<p class="note">{_text(each)}</p>' for each in table.notes)
    if not table.rows:
        return notes
    # On a narrow screen, each cell shows its column's name in the place of the header.
    marks = [
        f'data-label="{_text(name)}"' + (' class="number"' if isinstance(cell, int) else "")
        for name, cell in zip(table.header, table.rows[0], strict=True)
    ]

    def row(tag: str, cells: list[str] | list[object]) -> str:
        texts = (f"{cell:,}" if isinstance(cell, int) else _text(cell or "") for cell in cells)
        pairs = zip(marks, texts, strict=True)
        return f"<tr>{''.join(f'<{tag} {mark}>{text}</{tag}>' for mark, text in pairs)}</tr>\n"

    head, body = row("th", table.header), "".join(row("td", cells) for cells in table.rows)
    return f'<table class="report"><thead>{head}</thead><tbody>{body}</tbody></table>{notes}'
