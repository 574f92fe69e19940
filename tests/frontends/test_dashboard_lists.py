"""The dashboard's counts and long lists in Chromium, against real instances."""

import os
import re
import subprocess

import pytest
import redis
from playwright.sync_api import expect

from harness.processes import free_port
from harness.servers import local_redis
from tests import accounts
from tests.calls import at_once, check, check_many, check_request, error_of, passes
from tests.frontends.test_dashboard import HOSTILE, TOKEN, browser, page, press, rows, visit

__all__ = ["browser", "page", "visit"]  # These are fixtures.

RULES = """
domain: test
access:
  - deny: [198.51.100.0/24, "2001:db8::7"]
limits:
  - {name: tight, when: {path: "/it's/{id}/*", method: POST}, per: client_ip, rate: 50/d}
  - {name: loose, when: {method: POST}, unless: {plan: pro}, per: client_ip, rate: 500/d}
  - {name: trial, when: {method: POST}, per: client_ip, rate: 20/d, shadow: true}
"""
POLICIES = """
  - {name: pay, when: {path: /pay}, rate: 5/d, on_failure: deny}
  - {name: pages, when: {path: /page}, rate: 2/d, on_failure: local}
"""
POST = "path=/it's/1/x method=POST client_ip=192.0.2.9"
PHONE = {"width": 375, "height": 600}


def expect_totals(page, **totals):
    for title, text in totals.items():
        tile = page.locator("#totals div").filter(has_text=re.compile(f"^{title}"))
        expect(tile.locator("dd")).to_have_text(text)


def test_requests_count_once_and_every_kind_of_refused_caller_is_named(serve, page, visit):
    service = serve(RULES)
    visit(service)
    expect(rows(page, "rules")).to_contain_text(["path is /it's/{id}/*", "unless plan is pro"])
    expect(rows(page, "access")).to_contain_text(["deny198.51.100.0/24, 2001:db8::7/128"])

    at_once(service, 100, POST)
    expect_totals(page, Allowed="50", Refused="50", Share="50.0%", Would="30")
    expect(rows(page, "shadowed")).to_contain_text(["client_ip=192.0.2.9test/trial80"])

    at_once(service, 100, "client_ip=198.51.100.7")
    assert not passes(service, "remote_address=2001:db8::7")
    expect_totals(page, Allowed="50", Refused="151", Denied="101")
    denied = "client_ip=198.51.100.7test, access list100", "client_ip=2001:db8::7test, access list1"
    expect(rows(page, "callers")).to_contain_text([denied[0], "test/tight50", denied[1]])


def test_the_empty_pages_request_works_as_pasted(serve, page, visit, program):
    program("curl")
    visit(serve(RULES, "--admin-token", TOKEN), expected_status=401)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#example")).to_be_visible()
    command = page.locator("#example pre").inner_text()
    assert TOKEN not in command

    env = os.environ | {"no_proxy": "127.0.0.1", "RATEKEEPER_ADMIN_TOKEN": TOKEN}
    subprocess.run(["sh", "-c", command], check=True, capture_output=True, env=env)
    expect(page.locator("#limits")).to_contain_text("test/tight")
    expect(page.locator("#example")).to_be_hidden()


def test_checks_that_a_full_or_read_only_redis_fails_are_charted(serve, page, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    client = stack.enter_context(redis.Redis.from_url(url))
    service = serve(RULES + POLICIES, redis=url)
    page.goto(f"http://{service.admin}")
    expect(page.locator("#status")).to_contain_text("Live")
    expect(page.locator("#chart").get_by_text("Failed")).to_be_hidden()

    client.config_set("maxmemory", 1)
    assert error_of(check, service, POST)
    expect(page.get_by_role("alert")).to_contain_text("Redis is full")
    client.config_set("maxmemory", 0)
    client.replicaof("127.0.0.1", free_port())
    assert not check(service, "path=/pay").allowed
    at_once(service, 3, "path=/page")
    expect(page.get_by_role("alert")).to_contain_text("Redis is read-only")
    expect_totals(page, Allowed="2", Refused="1", Failed="2", Limited="3")
    expect(page.locator("#chart").get_by_text("Failed")).to_be_visible()


def test_more_limits_than_a_report_holds_are_all_found_by_keyboard(serve, page, visit):
    limits = [f"  - {{name: n{n:03}, when: {{a: v{n}}}, rate: 9/d}}" for n in range(700)]
    service = serve("\n".join(["domain: test", "limits:", *limits]))
    page.set_viewport_size(PHONE)
    visit(service)
    check_many(service, [check_request(f"a=v{n}") for n in range(700)])
    area, key = page.locator("#limits"), page.keyboard.press
    expect(area).to_contain_text("1\N{EN DASH}100 of 700")
    expect(page.locator("#rule-count")).to_contain_text("200 of 700 limits; search")

    page.get_by_label("Search the active limits").focus()
    for name in "Tab", "End", "ArrowUp":
        key(name)
    expect(area.get_by_role("button", name="test/n098")).to_be_focused()
    for name in "Tab", "Tab", "Enter":
        key(name)
    expect(rows(page, "limits").first).to_contain_text("test/n100")

    page.get_by_label("Search the active limits").fill("N654")
    expect(rows(page, "limits")).to_have_count(1)
    press(area, "test/n654")
    expect_totals(page, Allowed="1")
    expect(page.locator("#totals")).to_be_in_viewport()


@pytest.fixture
def saas(serve):
    service = serve(accounts.RULES)
    for start in range(0, 1500, 500):
        some = [{accounts.KEY: f"k{n}", "org": f"org{n}"} for n in range(start, start + 500)]
        records = [{"domain": "saas", "attributes": each} for each in some]
        accounts.post(service, "account_import", records=records)
    return service


def test_accounts_are_paged_and_searched_with_their_usage(saas, page, visit):
    accounts.set_account(saas, "s3cret", org=f"Müller {HOSTILE}", plan="pro")
    accounts.spend(saas, "s3cret", 7)
    page.set_viewport_size(PHONE)
    visit(saas)
    area, search = page.locator("#accounts"), page.get_by_label("Search the accounts")
    expect(area).to_contain_text("1,501 accounts")
    press(area, "Next")
    expect(area).to_contain_text("21\N{EN DASH}40 of at least")

    for text, found in (
        ("s3cret", "monthly: 7 of 1,000,000"),
        ("org=org1499", "monthly: 0 of 1,000 "),
        ("PLAN=pro MÜLLER", "daily: 7 of 500"),
    ):
        search.fill(text)
        expect(rows(page, "accounts")).to_contain_text([found])
        expect(area).to_contain_text("1 found among")
        expect(rows(page, "accounts")).to_be_in_viewport()
    expect(area).to_contain_text(HOSTILE)
    assert area.locator(".rows").evaluate("e => e.scrollWidth <= e.clientWidth")
    press(area, "Inspect")
    expect(page.locator("#inspect").get_by_text("493 of 500")).to_be_visible()
    expect(rows(page, "inspect").last).to_be_in_viewport()
    search.fill("nobody")
    expect(area).to_contain_text("No account matches")
