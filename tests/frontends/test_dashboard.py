"""The dashboard in Chromium, against real instances."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.processes import wait_until
from ratekeeper import Client, Limit
from tests.calls import ask, descriptor, passes
from tests.requirements import BROWSER

HOSTILE = "<img src=x onerror=alert(1)>"
RULES = f"""
domain: test
limits:
  - {{name: login, when: {{path: /login}}, per: client_ip, rate: 2/d}}
  - {{name: api, when: {{path: /api}}, per: user, rate: 2/d}}
  - {{name: "{HOSTILE}", when: {{path: /shown}}, per: user, rate: 1/d, show_values: true}}
"""
ANN, BOB = "path=/api user=ann", "path=/api user=bob"
TOKEN = "s3cr3t-t0ken"

expect.set_options(timeout=20_000)


# Not for the session: while Playwright runs, its event loop stops other tests from starting one.
@pytest.fixture(scope="module")
def browser(program):
    chromium = program(BROWSER)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def visit(page):
    """Opens an instance's dashboard. Any error on it, or request elsewhere, fails the test."""
    faults = []

    def visit(service, expected_status=None):
        def on_console(message):
            if message.type == "error" and f"status of {expected_status}" not in message.text:
                faults.append(message.text)

        def on_request(request):
            if not request.url.startswith(f"{origin(service)}/"):
                faults.append(request.url)

        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", faults.append)
        page.goto(origin(service))

    yield visit
    assert faults == []


def origin(service):
    return f"http://{service.admin}"


def verdicts(service, attributes, times):
    return [passes(service, attributes) for _ in range(times)]


def rows(page, section):
    return page.locator(f"#{section} tbody tr")


def press(area, name):
    button = area.get_by_role("button", name=name, exact=True)
    # A part of the page ignores a press until its last action has ended.
    expect(button.locator("xpath=ancestor::*[@aria-busy='true']")).to_have_count(0)
    button.click()


def inspect(page, attributes):
    expect(page.get_by_label("Domain")).to_have_value("test")
    page.get_by_label("Attributes").fill(attributes)
    page.get_by_label("Attributes").press("Enter")
    expect(page.locator("#inspect")).to_have_attribute("aria-busy", "false")


def override(page, effect, **fields):
    press(page, "Override")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Effect").select_option(effect)
    for name, text in fields.items():
        dialog.locator(f"[name={name}]").fill(text)
    press(dialog, "Set override")


def test_one_instance_shows_the_traffic_and_health_of_another(serve, write, page, visit):
    newer = write(RULES + "  - {name: new, when: {a: b}, rate: 1/d}", "newer.yaml")
    shown, other = serve(RULES), serve(newer)
    visit(shown)
    expect(page.locator("#limits")).to_contain_text("No request has met a limit")

    verdicts(other, "path=/login client_ip=192.0.2.1", 7)
    verdicts(other, ANN, 2)
    verdicts(shown, ANN, 1)
    login, api = rows(page, "limits").nth(0), rows(page, "limits").nth(1)
    expect(login.locator("td")).to_have_text(["test/login", "2", "5", "71.4%", "0"])
    expect(api.locator("td")).to_have_text(["test/api", "2", "1", "33.3%", "0"])
    expect(page.locator("#totals dd")).to_have_text(["4", "6", "60.0%"])
    expect(rows(page, "callers")).to_contain_text(["client_ip=192.0.2.1", "user=#"])
    expect(rows(page, "instances")).to_have_count(2)
    expect(page.locator("#instances").get_by_text("other rules", exact=True)).to_have_count(1)
    expect(page.get_by_role("alert")).to_contain_text("different rules")
    other.process.kill()

    login.get_by_role("button").press("Enter")
    expect(page.locator("#totals dd")).to_have_text(["2", "5", "71.4%"])
    expect(login.get_by_role("button", pressed=True)).to_be_focused()

    press(rows(page, "callers").nth(0), "Inspect")
    expect(rows(page, "inspect")).to_contain_text(["0 of 2"])
    press(rows(page, "callers").nth(1), "Inspect")
    expect(rows(page, "inspect")).to_contain_text([re.compile("api.*user=#.*0 of 2")])
    expect(page.locator("#instances")).to_contain_text("silent for")


def test_inspect_and_reset(serve, page, visit):
    service = serve(RULES)
    visit(service, expected_status=404)
    verdicts(service, ANN, 2)
    verdicts(service, BOB, 2)

    inspect(page, "ann")
    expect(page.locator("#inspect")).to_contain_text("key=value")
    inspect(page, "path=/elsewhere")
    expect(page.locator("#inspect")).to_contain_text("no caller's bucket")
    inspect(page, ANN)
    expect(rows(page, "inspect")).to_contain_text(["0 of 2"])

    press(page, "Reset caller")
    press(page.get_by_role("dialog"), "Reset")
    expect(rows(page, "inspect")).to_contain_text(["2 of 2"])
    assert verdicts(service, ANN, 3) == [True, True, False]
    assert not passes(service, BOB)

    page.get_by_label("Search the rules").fill("api")
    expect(rows(page, "rules")).to_have_count(1)
    press(page, "Reset all")
    page.keyboard.press("Escape")
    expect(page.locator("#rules")).to_have_attribute("aria-busy", "false")
    assert not passes(service, BOB)

    press(page, "Reset all")
    press(page, "Reset everyone")
    expect(page.locator("#rules")).to_contain_text("Reset test/api for everyone")
    assert passes(service, ANN) and passes(service, BOB)


def test_overrides_change_another_instances_verdicts(serve, page, visit):
    shown, other = serve(RULES), serve(RULES)
    visit(shown, expected_status=400)
    inspect(page, ANN)

    override(page, "rate", rate="fast")
    expect(page.get_by_role("dialog").get_by_role("status")).to_contain_text("fast")
    press(page, "Cancel")

    override(page, "rate", rate="50/d", note="launch day")
    expect(rows(page, "overrides")).to_contain_text([re.compile("50/d.*launch day.*active")])
    expect(rows(page, "inspect")).to_contain_text(["50 of 50"])
    look = descriptor(*ANN.split(), cost=0)
    wait_until(lambda: ask(other, look).statuses[0].limit_remaining == 50)
    assert verdicts(other, ANN, 3) == [True] * 3

    inspect(page, BOB)
    override(page, "block")
    expect(rows(page, "overrides")).to_have_count(2)
    wait_until(lambda: not passes(other, descriptor(*BOB.split(), cost=0)))
    assert not passes(other, BOB)

    press(rows(page, "overrides").filter(has_not_text="launch day"), "Remove")
    press(page.get_by_role("dialog"), "Remove")
    expect(rows(page, "overrides")).to_have_count(1)
    wait_until(lambda: passes(other, descriptor(*BOB.split(), cost=0)))
    assert passes(other, BOB)


def test_hostile_text_stays_text_and_fits_a_phone(serve, page, visit):
    service = serve(RULES, env={"RATEKEEPER_NAME": HOSTILE})
    page.set_viewport_size({"width": 375, "height": 700})
    visit(service)
    long = HOSTILE + "w" * 150
    verdicts(service, descriptor("path=/shown", ("user", long)), 2)

    expect(rows(page, "callers")).to_contain_text([f"user='{long}'"])
    press(page, f"test/{HOSTILE}")
    inspect(page, f'path=/shown user="{long}"')
    expect(rows(page, "inspect")).to_contain_text(["0 of 1"])
    override(page, "exempt", note=f"note {long}")
    expect(rows(page, "overrides")).to_contain_text([f"note {long}"])
    press(page, "Remove")

    for area in "traffic", "limits", "instances", "inspect", "rules", "confirm-dialog":
        expect(page.locator(f"#{area}")).to_contain_text(HOSTILE)
    expect(page.locator("img")).to_have_count(0)
    too_wide = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.outerHTML)"
    assert page.locator("html, section, .rows, dialog").evaluate_all(too_wide) == []


def test_the_token_is_asked_for_once(serve, page, visit):
    visit(serve(RULES, "--admin-token", TOKEN), expected_status=401)
    field = page.get_by_label("Token", exact=True)

    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("not accepted")
    expect(rows(page, "rules")).to_have_count(0)

    field.fill(TOKEN)
    field.press("Enter")
    expect(rows(page, "rules")).to_have_count(3)
    page.reload()
    expect(rows(page, "rules")).to_have_count(3)
    assert page.evaluate("localStorage.length") == 0


def test_no_instance_is_called_healthy_while_the_page_is_offline(serve, page):
    service = serve(RULES)
    page.goto(origin(service))
    health = page.locator("#instances [data-title=Health]")
    expect(health).to_have_text(["healthy"])

    service.process.kill()
    expect(page.locator("#status")).to_have_text("Offline")
    expect(health).to_have_text(["unknown"])


def test_health_names_each_instances_trouble_and_stays_in_view(serve, write, page, visit):
    shown = serve(RULES, "--name", "a")
    other = serve(write(RULES, "other.yaml"), "--name", "b")
    page.set_viewport_size({"width": 375, "height": 500})
    visit(shown)
    status, alert = page.locator("#status"), page.get_by_role("alert")
    health = page.locator("#instances [data-title=Health]")
    expect(status).to_have_text("Live · 2 instances")

    write(RULES + "  - {name: new, when: {a: b}, rate: 1/d}")
    write(RULES + f'  - {{name: new, rate: "{HOSTILE}"}}', "other.yaml")
    expect(health).to_have_text(["healthy", "reload failed"])
    expect(alert).to_contain_text(re.compile(r"failed on b.*other\.yaml:7: .*<img.*To fix"))
    page.locator("#rules").scroll_into_view_if_needed()
    expect(alert).not_to_be_in_viewport()
    expect(status).to_have_text("reload failed")
    expect(status).to_be_in_viewport()
    status.click()
    expect(alert).to_be_in_viewport()

    other.process.terminate()
    expect(health).to_contain_text(["healthy", "stopped"])
    expect(status).to_have_text("Live · 1 instance")
    serve(RULES, "--name", "c", "--secret", "other")
    assert passes(shown, ANN, domain="tset")
    expect(alert).to_contain_text(re.compile("secrets differ.*a against c.*the domain `tset`"))
    expect(page.locator("img")).to_have_count(0)


def test_outages_are_shown(serve, proxy, page):
    service = serve(RULES, redis=proxy.url)
    page.goto(origin(service))
    expect(page.locator("#status")).to_contain_text("Live")

    proxy.close()
    expect(page.get_by_role("alert")).to_contain_text("Redis is away")
    expect(rows(page, "instances")).to_contain_text(["Redis is away"])
    service.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


@pytest.fixture
def other_site(write, stack):
    folder = write("<!doctype html><title>Another site</title><body>", "site/index.html").parent
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    stack.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


def test_another_site_cannot_make_a_change(serve, page, other_site):
    service = serve(RULES)
    verdicts(service, ANN, 2)
    url = f"{origin(service)}/api/reset"
    body = '{"domain": "test", "limit": "api", "everyone": true}'
    send = """([url, options]) => fetch(url, {method: "POST", ...options})
        .then(response => response.status, () => "blocked")"""
    as_json = {"body": body, "headers": {"Content-Type": "application/json"}}

    page.goto(other_site)
    assert page.evaluate(send, [url, as_json]) == "blocked"
    # This form needs no permission from the server, so the server itself must refuse it.
    with page.expect_response(url) as sent:
        page.evaluate(send, [url, {"body": body, "mode": "no-cors"}])
    assert 400 <= sent.value.status < 500
    assert not passes(service, ANN)

    # In a frame, the other site could steer the operator's clicks.
    with page.expect_console_message(lambda message: "frame" in message.text.lower()):
        page.set_content(f'<iframe src="{origin(service)}"></iframe>')
    expect(page.frame_locator("iframe").locator("#rules")).to_have_count(0)

    # The same call works from the dashboard, so it was the origin that stopped it.
    page.goto(origin(service))
    assert page.evaluate(send, [url, as_json]) == 200
    assert passes(service, ANN)


def test_an_inline_limit_is_listed_inspected_overridden_and_reset(serve, page, visit, stack):
    shown, other = serve(RULES), serve(RULES)
    visit(shown)
    expect(rows(page, "rules")).to_have_count(3)
    client = Client(other.grpc, domain="django", timeout=10)
    stack.callback(client.close)
    limit = Limit("2/86400s", algorithm="fixed_window", count_denied=True)
    caller = {"group": HOSTILE, "methods": "POST", "key": "192.0.2.7/32"}
    assert [client.check(caller, limit=limit).allowed for _ in range(3)] == [True, True, False]

    name = f"django/(inline) 2/86400s at {HOSTILE} POST"
    expect(rows(page, "callers")).to_contain_text([name])
    press(rows(page, "callers"), "Inspect")
    expect(rows(page, "inspect")).to_contain_text(["0 of 2"])
    override(page, "rate", rate="9/d")
    expect(rows(page, "inspect")).to_contain_text(["of 9"])
    expect(rows(page, "overrides")).to_contain_text([name])
    client.pause(caller, 3600, limit=limit)
    press(page.locator("#inspect"), "Inspect")
    expect(rows(page, "inspect")).to_contain_text(["paused for"])
    press(rows(page, "rules").filter(has_text=name), "Reset all")
    press(page.get_by_role("dialog"), "Reset everyone")
    expect(page.locator("#rules")).to_contain_text("for everyone")
    press(page.locator("#inspect"), "Inspect")
    expect(rows(page, "inspect")).to_contain_text(["9 of 9"])
