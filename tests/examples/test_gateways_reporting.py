"""Limits that go by the response, through the files in examples/ and the real gateways."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from harness.gateways import gateway
from harness.processes import free_port, wait_until
from harness.releases import FORMAT_1
from ratekeeper_server.limiter.tickets import MAX_ITEMS
from tests.admin import run
from tests.application import Application
from tests.calls import check, metric
from tests.examples.test_gateways import RELEASING
from tests.requirements import first_release

RULES = """
domain: shop
headers: all
limits:
  - {name: login, when: {path: /login}, rate: 3/15m, reset_on: 2xx}
  - {name: scanners, when: {path: /scan}, rate: 2/d, count_on: 404, block_for: 10m}
  - {name: growing, when: {path: /grow}, rate: 1/300ms, count_on: 401, block_for: [400ms, 1h]}
  - {name: paid, when: {path: [/paid, /export]}, rate: 9/d, refund_on: 5xx}
  - {name: one, when: {path: /export}, concurrency: 1}
  - {name: output, when: {path: /chat}, rate: 1000/d, algorithm: fixed_window, counts: output}
  - {name: spend, when: {path: /chat}, rate: 9/d, algorithm: fixed_window, counts: usd, decimals: 3}
  - {name: kept, when: {path: [/leave, /upload]}, rate: 9/d, reset_on: 2xx, refund_on: [4xx, 5xx]}
  - {name: sales, when: {path: [/sale, /upload]}, rate: 9/d, count_on: 2xx}
  - {name: strict, when: {path: /strict}, rate: 9/d, count_on: [404, 499]}
""" + "".join(
    [
        f'  - {{name: pool{n}, when: {{path: /most}}, per: "header:X-Api-Key", concurrency: 1}}\n'
        for n in range(15)
    ]
    + [
        f"  - {{name: day{n}, when: {{path: /most}}, rate: 9/d, reset_on: 2xx}}\n"
        for n in range(MAX_ITEMS)
    ]
)
COSTS = {"x-answer-ratekeeper-cost": "output=312, usd=0.007"}


def ports_of(service, app_port):
    own = {8080: service.http_port, 8081: service.grpc_port, 8082: service.spoe_port}
    return {9000: app_port, **own}


@pytest.fixture(scope="module")
def app():
    with closing(Application()) as app:
        yield app


@pytest.fixture(scope="module", params=RELEASING)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def shared_gateway(name, program, shared_instance, app, tmp_path_factory):
    ports = ports_of(shared_instance, app.server_port)
    with ExitStack() as stack:
        url = stack.enter_context(gateway(program(name), tmp_path_factory.mktemp(name), ports))
        yield stack.enter_context(httpx.Client(base_url=url, timeout=30))


@pytest.fixture
def http(shared_gateway, app, db):
    app.proceed.clear()
    app.waiting.clear()
    yield shared_gateway
    app.proceed.set()


@pytest.fixture
def start(program, stack, tmp_path, app):
    def start(name, service, app_port=app.server_port, **details):
        running = gateway(program(name), tmp_path, ports_of(service, app_port), **details)
        return stack.enter_context(httpx.Client(base_url=stack.enter_context(running), timeout=30))

    return start


def answered(http, path, status, headers=None):
    """Send a request that the application is to answer with this status."""
    return http.get(path, headers={"x-answer-status": str(status), **(headers or {})})


def statuses(http, path, *answers):
    return [answered(http, path, each).status_code for each in answers]


def listed(reply):
    """Return what is left of each limit in the RateLimit header."""
    items = [each.split(";") for each in reply.headers.get_list("ratelimit", split_commas=True)]
    return {name.strip('"'): int(left[2:]) for name, left, *_ in items}


def left(service, path):
    return check(service, f"path={path}", domain="shop", cost=0).limit.remaining


def test_three_of_twenty_parallel_guesses_pass(http):
    with ThreadPoolExecutor(20) as pool:
        found = pool.map(lambda _: answered(http, "/login", 401).status_code, range(20))

    assert sorted(found) == [401] * 3 + [429] * 17


def test_a_success_clears_the_count(http):
    found = statuses(http, "/login", 401, 401, 200, 401, 401, 401, 200)

    assert found == [401, 401, 200, 401, 401, 401, 429]


def test_counted_responses_earn_a_ban_that_refuses_the_next_request(http):
    assert statuses(http, "/scan", 200, 200, 200, 404, 200, 404) == [200, 200, 200, 404, 200, 404]
    refused = http.get("/scan")

    assert refused.status_code == 429
    assert int(refused.headers["retry-after"]) >= 590


def test_a_second_ban_is_longer(http):
    waits = []
    for pause in 0, 0.5:
        time.sleep(pause)
        assert answered(http, "/grow", 401).status_code == 401
        waits.append(http.get("/grow").headers["retry-after"])

    assert waits == ["1", "3600"]


def test_a_failure_is_refunded_once(http):
    replies = [answered(http, "/paid", each) for each in (200, 200, 500, 503, 404, 200)]

    assert [listed(each)["paid"] for each in replies] == [8, 7, 6, 6, 6, 5]


def test_the_gateways_own_error_is_refunded(start, service, name):
    http = start(name, service, app_port=free_port(), change=without_retries)

    assert http.get("/paid").status_code in (502, 503)
    wait_until(lambda: left(service, "/paid") == 9)


def without_retries(text):
    """HAProxy would try a closed port for three seconds."""
    return text.replace("backend app\n", "backend app\n    retries 0\n")


def test_costs_in_the_header_are_charged_and_hidden(http):
    replies = [http.get("/chat", headers=COSTS) for _ in range(2)]
    replies.append(http.get("/chat", headers={"x-answer-ratekeeper-cost": "usd=+8.986"}))

    assert [listed(each) for each in replies] == [
        {"output": 1000, "spend": 9},
        {"output": 688, "spend": 8},
        {"output": 376, "spend": 8},
    ]
    assert http.get("/chat").status_code == 429
    for each in *replies, http.get("/unlimited", headers=COSTS):
        assert not [name for name in each.headers if name.startswith("ratekeeper")]


def test_a_request_may_have_a_slot_and_a_report(http, service, app):
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(answered, http, "/export?slow", 500)
        wait_until(lambda: app.waiting)
        assert http.get("/export").status_code == 429
        app.proceed.set()
        assert listed(slow.result()) == {"one": 0, "paid": 8}

    wait_until(lambda: left(service, "/export") == 1)
    assert left(service, "/paid") == 9


def test_the_longest_token_comes_back(http, db, name):
    keys = [("x-api-key", f"key-{n}") for n in range(14 if name == "envoy" else 15)]

    assert len(listed(http.get("/most", headers=keys))) == 16
    wait_until(lambda: db.dbsize() == 1)  # Only the note that makes the report count once is left.


def test_a_request_without_such_limits_makes_no_report(http, service):
    before = metric(service, "requests_total")
    assert statuses(http, "/unlimited", 404, 500) == [404, 500]

    assert metric(service, "requests_total") == before


def test_an_end_user_can_forge_no_status_cost_or_token(http, service):
    own = httpx.get(f"{service.http}/auth_request/shop", headers={"x-forwarded-uri": "/login"})
    token = own.headers["ratekeeper-lease"]
    logged = f'[ratekeeper lease="{token}" status="200" state="--" cost="output=5"]'
    forged = {
        **dict.fromkeys(("Ratekeeper-Lease", "ratekeeper.lease"), token),
        **dict.fromkeys(("Ratekeeper-Status", "ratekeeper.status", "Status"), "200"),
        **dict.fromkeys(("Ratekeeper-Cost", "ratekeeper.cost"), "output=5"),
        "User-Agent": f"{logged}: /release/{token}\tRatekeeper-Status: 200",
        "X-Api-Key": "ratekeeper.lease",
    }
    for path in "/chat", f"/release/{token}", f"/chat?{logged}":
        assert answered(http, path, 200, forged).status_code == 200
    found = [answered(http, "/login?status=200", 401, forged).status_code for _ in range(3)]

    assert found == [401, 401, 429]
    assert listed(http.get("/chat"))["output"] == 1000


def test_an_end_user_cannot_cause_a_timeout_to_get_a_refund(http, app):
    hurried = {"x-envoy-upstream-rq-timeout-ms": "1", "x-envoy-internal": "true"}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(http.get, "/paid?slow", headers=hurried)
        wait_until(lambda: app.waiting)
        time.sleep(0.05)
        app.proceed.set()

    assert slow.result().status_code == 200
    assert listed(http.get("/paid"))["paid"] == 7


def hang_up(http, app, path, status):
    """Leave while the application is at work. It answers once the gateway has seen that."""
    app.proceed.clear()
    app.waiting.clear()
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as client:
        head = f"GET {path}?slow HTTP/1.1\r\nHost: shop\r\nX-Answer-Status: {status}\r\n\r\n"
        client.sendall(head.encode())
        wait_until(lambda: app.waiting)
    http.get("/unlimited")
    app.proceed.set()


def test_a_client_that_hangs_up_gains_nothing(http, service, app):
    hang_up(http, app, "/leave", 302)
    hang_up(http, app, "/sale", 200)
    hang_up(http, app, "/strict", 404)

    wait_until(lambda: left(service, "/sale") == left(service, "/strict") == 8)
    assert left(service, "/leave") == 8


def test_a_client_that_leaves_within_its_body_gets_no_refund(http, service, db):
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as client:
        client.sendall(b"POST /upload HTTP/1.1\r\nHost: shop\r\nContent-Length: 9\r\n\r\nhalf")
        wait_until(db.dbsize)
        http.get("/unlimited")

    wait_until(lambda: left(service, "/sale") == 8)
    assert left(service, "/leave") == 8


def test_a_client_that_only_cancels_requests_is_no_scanner(http, app):
    for _ in range(3):
        hang_up(http, app, "/scan", 200)

    assert listed(http.get("/scan")) == {"scanners": 2}


@pytest.mark.parametrize("page", ["return 200 page", "proxy_pass http://127.0.0.1:9000/"])
def test_nginx_reports_the_applications_answer_and_not_a_pages(start, service, page):
    own = "proxy_pass_request_headers off"
    site = (
        f"proxy_intercept_errors on; error_page 401 =200 /page; location /page {{ {own}; {page}; }}"
    )
    http = start("nginx", service, change=lambda text: text.replace("server {", f"server {{{site}"))

    assert answered(http, "/login", 401).status_code == 200
    assert answered(http, "/chat", 401, COSTS).status_code == 200
    redirected = http.get("/chat", headers={**COSTS, "x-answer-x-accel-redirect": "/page"})

    assert "ratekeeper-cost" not in redirected.headers
    wait_until(lambda: listed(http.get("/chat"))["output"] == 376)
    assert left(service, "/login") == 2


def test_nginx_keeps_the_costs_for_a_named_page_as_the_docs_say(start, service):
    page = "set $rk_cost $rk_app_cost; proxy_pass_request_headers off; proxy_pass http://127.0.0.1:9000;"
    site = f"proxy_intercept_errors on; error_page 401 = @page; location @page {{ {page} }}"
    http = start("nginx", service, change=lambda text: text.replace("server {", f"server {{{site}"))

    assert answered(http, "/chat", 401, COSTS).status_code == 200
    wait_until(lambda: listed(http.get("/chat"))["output"] == 688)


def test_nginx_reports_499_if_it_is_told_to_cancel_abandoned_requests(start, service, app):
    http = start(
        "nginx",
        service,
        change=lambda text: text.replace("abort on;  # Otherwise a client", "abort off; #"),
    )
    hang_up(http, app, "/strict", 200)

    wait_until(lambda: left(service, "/strict") == 8)


def test_haproxys_log_reports_when_its_message_could_not(start, service):
    rule = "http-response send-spoe-group"
    http = start("haproxy", service, change=lambda text: text.replace(rule, "#"))
    assert http.get("/chat", headers=COSTS).status_code == 200

    wait_until(lambda: listed(http.get("/chat"))["output"] == 688)


def test_an_older_configuration_still_frees_slots_and_is_told_what_it_lacks(
    start, serve, name, tmp_path
):
    first_release(tmp_path)
    service = serve(RULES)
    http = start(name, service, examples=tmp_path / FORMAT_1 / "examples")

    assert answered(http, "/export", 500).status_code == 500
    wait_until(lambda: left(service, "/export") == 1)
    assert left(service, "/paid") == 8
    assert "ends requests without their status" in service.log


@pytest.mark.parametrize("unable", ["caddy", "traefik"])
def test_a_gateway_that_cannot_report_hides_the_costs_and_is_named_at_once(start, serve, unable):
    service = serve(RULES)
    reply = start(unable, service).get("/chat", headers=COSTS)

    assert (reply.status_code, reply.headers.get("ratekeeper-cost")) == (200, None)
    assert service.log.count("shop/output, which goes by the response") == 1
    wait_until(lambda: "which goes by the response" in run(service, "doctor").stdout)
