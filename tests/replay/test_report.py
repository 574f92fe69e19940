"""What the report tells its reader, in the terminal and in Chromium."""

import json
import re

from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from ratekeeper_server.commands.replay import replay
from tests.replay.lines import combined, envoy, haproxy, json_line
from tests.requirements import BROWSER

RULES = """
domain: shop
access: [deny: 203.0.113.0/24]
limits: [{name: client, per: client_ip, rate: 5/m}]
"""


def run(write, lines, *options, rules=RULES):
    words = write(rules), "--log", write("\n".join(lines), "access.log"), *options
    result = CliRunner().invoke(replay, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def report_of(write, lines, *options, rules):
    return json.loads(run(write, lines, "--json", *options, rules=rules))


def test_gives_peaks_and_denied_addresses_and_says_what_is_cut(write):
    lines = [combined(0, f"11.0.{n >> 8}.{n & 255}") for n in range(2000)]
    lines += [combined(0, "192.0.2.1")] * 12 + [combined(0, "192.0.2.2")] * 8
    lines += [combined(at, "203.0.113.7") for at in (1, 2)] + [combined(0, "203.0.113.8")]
    output = run(write, lines, "--top", "1")
    assert "1/m (2 asked for more)" in output
    assert '"enough for 99.9%" is the rate' in output
    assert re.search(r"client_ip=192.0.2.1 +7 +12/m ", output)
    assert re.search(r"203.0.113.7 +2 +2026-01-01T00:00:01Z +2026-01-01T00:00:02Z", output)
    assert "1 of 2 refused callers" in output
    assert "1 of 2 denied addresses" in output


def test_counts_the_requests_that_lack_something(write):
    rules = 'domain: shop\nlimits: [{name: search, per: [client_ip, "query:q"], rate: 5/m}]'
    lines = [envoy(0, "-", "/?faq=1"), envoy(0, "192.0.2.1,unknown"), haproxy(0, path="/?%71=a")]
    report = report_of(write, lines, rules=rules)
    assert report["limits"][0]["lacking"] == {"client_ip": 1, "query:q": 2}
    starts = "1 of 3 requests have no client_ip", "2 of 3 requests have no query:q"
    starts += ("1 of 3 requests have a client_ip that is not an address",)
    starts += "1 of 3 requests list several addresses", "HAProxy logs no time zone"
    assert all(
        each.startswith(start) for each, start in zip(report["warnings"], starts, strict=True)
    )

    tree = """
        domain: shop
        descriptors: [{key: remote_address, rate_limit: {unit: day, requests_per_unit: 1}}]"""
    warning = report_of(write, lines, rules=tree)["warnings"][0]
    assert warning.startswith("1 of 3 requests lack what makes the descriptor")


def test_masks_repeat_only_with_a_secret(write):
    rules = "domain: shop\nlimits: [{name: users, per: user, rate: 0/m}]"
    lines = [json_line(0, user="ann")]
    masks = [
        report_of(write, lines, *more, rules=rules)["limits"][0]["most_refused"][0]["caller"]
        for more in [(), (), ("--secret", "s"), ("--secret", "s")]
    ]
    assert masks[0] != masks[1] != masks[2] == masks[3]


def test_the_page_keeps_to_utc_and_fits_a_phone(write, tmp_path, program):
    # New York's clocks skip from 02:00 to 03:00 on 8 March 2026, which is 66 days in.
    lines = [combined(66 * 86_400 + hour * 3600) for hour in range(10) for _ in range(7)]
    path = tmp_path / "report.html"
    run(write, [*lines, combined(66 * 86_400, "203.0.113.7")], "--html", path)
    record_labels = """
        window.labels = [];
        CanvasRenderingContext2D.prototype.fillText = (text, x) => labels.push([text, x]);"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program(BROWSER))
        drawn = []
        for zone in "UTC", "America/New_York":
            page = browser.new_page(timezone_id=zone)
            page.add_init_script(record_labels)
            page.goto(path.as_uri())
            drawn.append(page.evaluate("labels"))
        assert drawn[0] == drawn[1]
        assert {"2026-03-08", *(f"0{hour}:00" for hour in range(10))} <= dict(drawn[1]).keys()

        page.set_viewport_size({"width": 360, "height": 700})
        page.reload()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        boxes = [cell.bounding_box() for cell in page.locator("td.number").all()]
        assert len(boxes) == 6
        assert all(box["x"] + box["width"] <= 360 for box in boxes)
        assert "203.0.113.7" in page.locator("section").first.inner_text()
