"""A report as one HTML file that loads nothing."""

import base64
import hashlib
import html
import json
from dataclasses import asdict
from importlib.resources import files
from string import Template

from ratekeeper_server.replay.report import Report, Timeline
from ratekeeper_server.replay.tables import Table, callers_table, limits_table, refusals_text
from ratekeeper_server.text import printable


def render(report: Report, timelines: list[Timeline]) -> str:
    plots = {each.name: _plot(each) for each in timelines}
    headline, *facts = report.summary()
    script = "\n".join(map(_resource, ("vendor/uplot/uPlot.iife.min.js", "replay/page.js")))
    used = [each for each in report.limits if each.requests or each.lacks]
    if idle := len(report.limits) - len(used):
        facts.append(f"{idle:,} of the limits met no request")
    return Template(_resource("replay/page.html")).substitute(
        domain=_text(report.domain),
        headline=_text(headline),
        facts=_text(" · ".join(facts)),
        warnings="".join(f'<p class="warning">{_text(each)}</p>' for each in report.warnings),
        plot=plots[None],
        limits=_table(limits_table(used)),
        sections="".join(
            f"<section><h2>{_text(each.name)}</h2><p>{_text(refusals_text(each))}</p>"
            f"{plots.get(each.name, '')}{_table(callers_table(each))}</section>"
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


def _plot(timeline: Timeline) -> str:
    return f'<div class="plot" data-timeline="{html.escape(json.dumps(asdict(timeline)))}"></div>'


def _table(table: Table) -> str:
    if not table.rows:
        return ""
    sides = [' class="number"' if isinstance(cell, int) else "" for cell in table.rows[0]]

    def row(tag: str, cells: list[str] | list[object]) -> str:
        texts = (f"{cell:,}" if isinstance(cell, int) else _text(cell or "") for cell in cells)
        pairs = zip(sides, texts, strict=True)
        return f"<tr>{''.join(f'<{tag}{side}>{text}</{tag}>' for side, text in pairs)}</tr>\n"

    body = "".join(row("td", cells) for cells in table.rows)
    return f'<div class="wide"><table>{row("th", table.header)}{body}</table></div>'
