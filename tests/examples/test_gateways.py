"""The files in examples/, in the real Envoy, nginx, HAProxy, Caddy and Traefik."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from harness.gateways import gateway
from harness.processes import wait_until
from ratekeeper import Client
from tests.application import Application
from tests.calls import metric

RULES = """
domain: shop
trusted_proxies: [127.0.0.3]
access: [{deny: 127.0.0.2}]
limits:
  - {name: login, when: {path: /login, method: POST, host: shop.test}, per: client_ip, rate: 2/d}
  - {name: api, when: {path: /api/*}, per: "header:X-Api-Key", rate: 2/d}
  - {name: shared, when: {path: /shared}, rate: 50/d}
  - {name: queue, when: {path: /queue}, rate: 5/s, algorithm: leaky_bucket, burst: 3}
  - {name: slow-queue, when: {path: /slow-queue}, rate: 1/m, algorithm: leaky_bucket, burst: 3}
  - {name: one, when: {path: /export}, concurrency: 1}
  - {name: many, when: {path: /many}, concurrency: 1000}
  - {name: bots, when: {"cookie:bot": "1"}, rate: 0/s, response: {redirect: /challenge}}
  - {name: probes, when: {path: "*.php"}, rate: 0/s, response: drop}
  - name: page
    when: {"query:page": "*"}
    rate: 0/m
    response: {status: 503, body: "<b>né</b>", headers: {Content-Type: text/html, X-Why: page}}
"""
ALL = ["envoy", "nginx", "haproxy", "caddy", "traefik"]
RELEASING = ["envoy", "nginx", "haproxy"]
FAIL_CLOSED = {
    "envoy": ("failure_mode_deny: false", "failure_mode_deny: true"),
    "nginx": (r".*# remove this line to fail closed", ""),
    "haproxy": ("# To fail closed: ", ""),
    "caddy": (r"(?s)\t# Remove this block to fail closed.*?\n\t}\n", ""),
    "traefik": ("", ""),
}


@pytest.fixture
def app(stack):
    return stack.enter_context(closing(Application()))


@pytest.fixture
def start(program, stack, tmp_path, app):
    def start(name, service, change=lambda text: text, **details):
        ports = {
            9000: app.server_port,
            8080: service.http_port,
            8081: service.grpc_port,
            8082: service.spoe_port,
        }
        url = stack.enter_context(gateway(program(name), tmp_path, ports, change, **details))
        return stack.enter_context(httpx.Client(base_url=url, timeout=30))

    return start


def coming_from(address, http):
    return httpx.Client(
        base_url=http.base_url, transport=httpx.HTTPTransport(local_address=address)
    )


@pytest.mark.parametrize("name", ALL)
def test_what_the_end_user_gets(start, service, name):
    http = start(name, service)
    first, _, refused = [http.get("/api/items") for _ in range(3)]  # without a key
    assert (first.status_code, refused.status_code) == (200, 429)
    assert int(refused.headers["retry-after"]) == pytest.approx(43_200, abs=30)
    assert refused.headers["ratelimit"].startswith('"api";r=0;')
    assert refused.headers["ratelimit-policy"] == '"api";q=2;w=86400'
    if name != "traefik":  # it gives an allowing answer's headers only to the backend
        assert first.headers["ratelimit"] == '"api";r=1;t=43200;a=1;w=43200'
    assert not {"ratelimit", "retry-after"} & set(http.get("/unlimited").headers)
    odd = [http.get("/api/items", headers={b"x-api-key": b"\xff"}).status_code for _ in range(3)]
    assert odd == [200, 200, 429]

    redirected = http.get("/", headers={"cookie": "a=b; bot=1"})
    assert (redirected.status_code, redirected.headers["location"]) == (302, "/challenge")
    page = http.post("/?page=1", content="hello")
    assert (page.status_code, page.text, page.headers["retry-after"]) == (503, "<b>né</b>", "60")
    assert (page.headers["content-type"], page.headers["x-why"]) == ("text/html", "page")
    with coming_from("127.0.0.2", http) as denied:
        assert denied.get("/").status_code == 403

    if name in ("envoy", "traefik"):
        assert http.get("/admin.php").status_code == 429
    else:
        with pytest.raises(httpx.TransportError):
            http.get("/admin.php", timeout=0.5)

    began = time.monotonic()
    assert [http.get("/queue").status_code for _ in range(4)] == [200] * 4
    assert time.monotonic() - began > 0.59
    assert [http.get("/slow-queue").status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("name", ALL)
def test_an_end_user_chooses_no_bucket_and_is_charged_once(start, service, name):
    http = start(name, service)
    before = metric(service, "requests_total")
    forged = [
        {},
        {"X-Forwarded-For": "192.0.2.1", "X-Real-IP": "192.0.2.1", "Forwarded": "for=192.0.2.1"},
        [("X-Forwarded-For", "192.0.2.2, 127.0.0.3"), ("X-Forwarded-For", "192.0.2.3")],
        {"X-Forwarded-Uri": "/free", "X-Forwarded-Method": "GET", "X-Forwarded-Host": "other"},
        {"Connection": "X-Forwarded-For, X-Forwarded-Uri, X-Forwarded-Method, X-Forwarded-Host"},
        {"Connection": "Upgrade", "Upgrade": "h2c", "Expect": "100-continue"},
        {"Host": "SHOP.test.:80", "X-Filler": "x" * 7000},
    ]
    statuses = []
    for extra in forged:
        headers = httpx.Headers(extra)
        headers.setdefault("host", "shop.test")
        statuses.append(
            http.post("/%6cogin?domain=other&x=/../other", headers=headers, content="x").status_code
        )

    unasked = name == "envoy"  # it rejects that Connection header itself
    assert statuses == [200, 200, 429, 429, 400 if unasked else 429, 429, 429]
    assert metric(service, "requests_total") == before + 7 - unasked


@pytest.mark.parametrize("name", ["nginx", "haproxy"])
def test_behind_a_trusted_load_balancer_its_header_names_the_client(start, service, name):
    with coming_from("127.0.0.3", start(name, service)) as balancer:
        lists = "1.1.1.1, 192.0.2.1:4711", "2.2.2.2, 192.0.2.1:80", "192.0.2.1", "[2001:db8::1]:443"
        replies = [
            balancer.post("/login", headers={"host": "shop.test", "X-Forwarded-For": each})
            for each in lists
        ]

    assert [each.status_code for each in replies] == [200, 200, 429, 200]


def test_nginx_charges_once_across_an_internal_redirect(start, service, db, tmp_path):
    (tmp_path / "site/export").mkdir(parents=True)
    (tmp_path / "site/export/index.html").write_text("hello")
    http = start(
        "nginx",
        service,
        lambda text: re.sub(r"proxy_pass http://127.*", f"root {tmp_path}/site;", text),
    )
    reply = http.get("/export/")

    assert (reply.text, reply.headers["ratelimit"]) == ("hello", '"one";r=0;a=0')
    wait_until(lambda: db.dbsize() == 0)


@pytest.mark.parametrize("name", RELEASING)
def test_a_slot_comes_back_however_the_request_ends(start, service, app, db, name):
    http = start(name, service)
    with socket.create_connection(("127.0.0.1", http.base_url.port)) as leaving:
        leaving.sendall(b"GET /export?slow HTTP/1.1\r\nHost: shop\r\n\r\n")
        wait_until(lambda: app.waiting)
        assert http.get("/export").status_code == 429
    app.proceed.set()
    wait_until(lambda: db.dbsize() == 0)

    app.proceed.clear()
    with ThreadPoolExecutor(5) as pool:
        five = [pool.submit(http.get, "/export?slow") for _ in range(5)]
        wait_until(lambda: sum(each.done() for each in five) == 4)
        app.proceed.set()
        assert sorted(each.result().status_code for each in five) == [200] + [429] * 4
    wait_until(lambda: db.dbsize() == 0)

    app.close()
    assert http.get("/export").status_code in (502, 503)
    wait_until(lambda: db.dbsize() == 0)


@pytest.mark.parametrize("name", RELEASING)
def test_clients_that_leave_at_once_leak_no_slot(start, service, db, name):
    http = start(name, service)
    for count in range(200):
        with socket.create_connection(("127.0.0.1", http.base_url.port)) as leaving:
            verb = b"GET" if count % 10 else b"BREW"
            leaving.sendall(verb + b" /many HTTP/1.1\r\nHost: shop\r\n\r\n")
            time.sleep(count % 20 / 20_000)

    assert http.get("/many").status_code == 200
    wait_until(lambda: db.dbsize() == 0)


@pytest.mark.parametrize("name", ALL)
def test_a_repeated_header_is_no_way_round(start, service, name):
    http = start(name, service)
    keys = [[("x-api-key", f"new-{n}"), ("x-api-key", "k")] for n in range(3)]
    cookies = [("cookie", "a=b"), ("cookie", "bot=1")]

    assert [http.get("/api/items", headers=each).status_code for each in keys] == [200, 200, 429]
    assert http.get("/", headers=cookies).status_code == 302


def test_nginx_logs_the_status_that_the_client_got(start, service, tmp_path):
    http = start("nginx", service)
    statuses = [str(http.get("/api/items").status_code) for _ in range(3)]
    log = next(tmp_path.glob("nginx-*/access.log"))

    wait_until(lambda: re.findall(r'" (\d{3}) ', log.read_text()) == statuses)


def test_a_gateway_that_cannot_release_takes_no_slot_and_the_log_says_so(start, service):
    http = start("caddy", service)

    assert [http.get("/export").status_code for _ in range(3)] == [200] * 3
    assert service.log.count("cannot say when a request ends") == 1


@pytest.mark.parametrize("name", ALL)
def test_failing_open_and_closed(start, serve, proxy, app, name):
    service = serve(RULES, redis=proxy.url)
    usual = start(name, service)
    closed = start(name, service, lambda text: re.sub(*FAIL_CLOSED[name], text))
    assert closed.get("/shared").status_code == 200

    for fault in proxy.close, lambda: (service.process.kill(), service.process.wait()):
        fault()
        before = app.served
        assert closed.post("/shared", content="x").status_code >= 500
        assert usual.post("/shared", content="x").is_success == (name != "traefik")
        assert app.served == before + (name != "traefik")


@pytest.mark.parametrize("name", ["nginx", "haproxy", "caddy"])
def test_a_misspelt_domain_is_loud(start, service, name):
    http = start(
        name, service, lambda text: text.replace("/shop", "/shpo").replace("(shop)", "(shpo)")
    )

    assert http.get("/").status_code in (404, 500)
    assert service.log.count("has the domain `shpo`") == 1


def test_one_limit_holds_across_every_gateway_and_the_client(start, service, serve, stack):
    instances = [service, serve(RULES)]
    fronts = [start(name, instances[n % 2]) for n, name in enumerate(ALL)]
    limiter = stack.enter_context(Client(service.grpc, domain="shop", timeout=10))
    callers = [lambda http=http: http.get("/shared").status_code == 200 for http in fronts]
    callers.append(lambda: limiter.check({"path": "/shared"}).allowed)
    assert all(call() for call in callers)

    with ThreadPoolExecutor(12) as pool:
        assert sum(pool.map(lambda call: call(), callers * 30)) == 50 - len(callers)
