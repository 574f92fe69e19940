"""Inspecting, overriding and finding callers in Chromium, against a real instance."""

import re

import pytest
from playwright.sync_api import expect

from tests.calls import passes
from tests.control.test_callers import KEY, RULES, post
from tests.frontends.test_dashboard import browser, inspect, override, page, press, rows, visit

__all__ = ["RULES", "browser", "page", "visit"]  # These are fixtures, and what one of them reads.

PHONE = {"width": 375, "height": 600}


def test_a_masked_caller_is_blocked_and_gets_its_standing_rate_back(service, page, visit):
    page.set_viewport_size(PHONE)
    post(service, "override_set", {KEY: "k1"}, limit="api", rate="2/d", note="Acme")
    assert [passes(service, f"path=/api {KEY}=k1") for _ in "123"] == [True, True, False]
    visit(service)

    press(rows(page, "callers"), "Inspect")
    expect(rows(page, "inspect")).to_contain_text(["0 of 2"])
    expect(rows(page, "inspect")).to_be_in_viewport()
    override(page, "block")
    expect(page.locator("#inspect")).to_contain_text(f"Set 1 override: {KEY}=#")
    expect(rows(page, "inspect")).to_contain_text(["blocked"])
    assert passes(service, "path=/api")

    expect(rows(page, "overrides")).to_contain_text(["block", "rate 2/d"])
    press(rows(page, "overrides").first, "Remove")
    expect(page.get_by_role("dialog")).to_contain_text("back to its override of rate 2/d")
    press(page.get_by_role("dialog"), "Remove")
    expect(rows(page, "overrides")).to_have_text([re.compile("rate 2/d.*Acme.*active")])
    expect(rows(page, "inspect")).to_contain_text(["0 of 2"])


@pytest.mark.parametrize(
    "act",
    [
        lambda page: inspect(page, "user=kim"),
        lambda page: page.get_by_label("Search the overrides").fill("kim"),
        lambda page: press(rows(page, "overrides"), "Remove"),
    ],
    ids=["inspect", "search", "remove"],
)
def test_news_of_a_removal_lasts_until_the_next_action(service, page, visit, act):
    for user in "kim", "sam":
        post(service, "override_set", {"user": user}, block=True)
    visit(service)
    press(rows(page, "overrides").filter(has_text="sam"), "Remove")
    press(page.get_by_role("dialog"), "Remove")
    expect(page.locator("#overrides .outcome")).to_have_text("Removed.")

    act(page)
    expect(page.locator("#overrides .outcome")).to_be_empty()


def test_mistakes_show_at_once_and_the_form_shows_and_keeps_its_terms(service, page, visit):
    visit(service, expected_status=400)
    area, dialog = page.locator("#inspect"), page.get_by_role("dialog")
    inspect(page, "client_ip=203.0.113.9 colour=red")
    expect(rows(page, "inspect")).to_contain_text(["denied by the access list"])
    expect(area).to_contain_text("No limit reads `colour`")
    page.get_by_label("Attributes").fill("remote_address=192.0.2.999")
    press(page, "Override")
    expect(area).to_contain_text("not one address")
    expect(rows(page, "inspect")).to_have_count(0)

    inspect(page, f"{KEY}=k2")
    press(page, "Override")
    expect(dialog).to_contain_text("export: 100/d, token_bucket, burst 20")
    dialog.get_by_label("In the limit").select_option("export")
    expect(dialog.get_by_label("Burst")).to_have_value("20")
    dialog.get_by_label("Rate", exact=True).fill("fast")
    dialog.get_by_label("Note").fill("launch")
    press(dialog, "Set override")
    expect(dialog.get_by_role("status")).to_contain_text("fast")
    press(dialog, "Cancel")

    press(page, "Override")
    expect(dialog.get_by_label("Note")).to_have_value("launch")
    dialog.get_by_label("In the limit").select_option("export")
    dialog.get_by_label("Rate", exact=True).fill("900/d")
    dialog.get_by_label("Ends").select_option("until")
    dialog.get_by_label("Local time").fill("20277-01-01T00:00")
    press(dialog, "Set override")
    expect(dialog.locator("input:invalid")).to_have_attribute("name", "until")
    dialog.get_by_label("Ends").select_option("never")

    held = []
    page.route("**/override_set", lambda route: held.append(route))
    with page.expect_request("**/override_set"):
        press(dialog, "Set override")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    # A browser obeys the second Escape, whatever the page says.
    for _ in "12":
        page.keyboard.press("Escape")
    held[0].continue_()
    expect(area).to_contain_text("Set 1 override")
    expect(rows(page, "overrides")).to_contain_text(["rate 900/d, burst 20"])


def test_overrides_are_in_order_and_searched_and_keep_their_page(service, page, visit):
    users = [{"user": f"u{number:02}"} for number in range(60)] + [{KEY: "sesame"}]
    records = [{"domain": "test", "attributes": each, "block": True} for each in reversed(users)]
    post(service, "override_import", records=records)
    page.set_viewport_size(PHONE)
    visit(service)
    area, listed = page.locator("#overrides"), rows(page, "overrides")

    area.get_by_role("button", name="Next").press("Enter")
    expect(listed).to_contain_text([f"user=u{number}" for number in range(23, 48)])
    listed.first.get_by_role("button").press("ArrowDown")
    page.keyboard.press("Enter")
    page.get_by_role("dialog").get_by_role("button", name="Remove").press("Enter")
    expect(area).to_contain_text("26\N{EN DASH}50 of 61")
    expect(listed.nth(1)).to_contain_text("user=u25")
    expect(area.locator("button:focus")).to_have_text("Remove")

    page.get_by_label("Search the overrides").fill("sesame export")
    expect(listed).to_contain_text([f"{KEY}=#"])
    expect(listed).to_have_count(1)
    expect(listed).to_be_in_viewport()
