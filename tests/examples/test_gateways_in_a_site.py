"""The files in examples/ beside a site's own settings, and with requests that no browser sends."""

import re
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from harness.gateways import gateway
from harness.processes import free_port, wait_until
from tests.calls import metric
from tests.docs import code_blocks
from tests.examples.test_gateways import ALL, FAIL_CLOSED, RELEASING

POOLS = 17
RULES = """
domain: shop
limits:
  - {name: login, when: {path: /login}, per: client_ip, rate: 2/d}
  - {name: one, when: {path: /export}, concurrency: 1}
  - {name: closed, when: {path: /closed}, rate: 0/d, response: {status: 503, body: later}}
""" + "".join(
    f'  - {{name: pool{n}, when: {{path: /pools}}, per: "header:X-Api-Key", concurrency: 1}}\n'
    for n in range(POOLS)
)


class Site(BaseHTTPRequestHandler):
    """An application with a limit of its own, and a /auth that wants the cookie `user`."""

    def do_GET(self):
        if self.path == "/auth":
            self.send_response(204 if "user=" in self.headers.get("cookie", "") else 401)
            self.send_header("X-User", "kim")
        else:
            self.server.seen.append((self.path, self.headers["x-user"]))
            self.send_response(200)
            self.send_header("RateLimit", '"own";r=7')
            self.send_header("RateLimit-Policy", '"own";q=9')
            if "x-redirect" in self.headers:
                self.send_header("X-Accel-Redirect", self.headers["x-redirect"])
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def site(stack):
    site = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Site))
    site.seen = []
    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    stack.callback(site.shutdown)
    return site


@pytest.fixture
def start(program, stack, tmp_path, service, site):
    def start(name, change=lambda text: text, down=()):
        """The ports in `down` get nothing that listens."""
        ports = {
            9000: site.server_port,
            8080: service.http_port,
            8081: service.grpc_port,
            8082: service.spoe_port,
        }
        ports |= {each: free_port() for each in down}
        url = stack.enter_context(gateway(program(name), tmp_path, ports, change))
        return stack.enter_context(httpx.Client(base_url=url, timeout=30))

    return start


def statuses(http, path, count=3, **details):
    return [http.get(path, **details).status_code for _ in range(count)]


def raw_status(http, target, headers=b""):
    """The status for a POST that is sent as it is, or None if the gateway only hangs up."""
    sent = b"POST %b HTTP/1.1\r\nHost: shop\r\n%b\r\n" % (target, headers)
    with socket.create_connection(("127.0.0.1", http.base_url.port), timeout=10) as caller:
        with suppress(ConnectionError):
            caller.sendall(sent + b"0\r\n\r\n" * (b"chunked" in headers))
            if line := caller.makefile("rb").readline():
                return int(line[9:12])
        return None


TARGETS = [
    *(b"*/../login", b"*livez/../login", b"x:*livez/../login", b"x:*check/other/../../login"),
    *(b"login", b"../login", b"x:login", b"x:/login", b"http:/login", b"x:http://shop/login"),
    *(b"http://shop/login", b"HTTPS://shop/login", b"ftp://shop/login", b"http://shop//login"),
    *(b"//login", b"/LOGIN", b"/login?#x", b"/x/..%2flogin", b"/login?\xff", b"/login?%"),
    b"/login?" + b"a" * 7000,
]
HEADERS = [
    b"Transfer-Encoding: chunked\r\n",
    b"Connection: Upgrade\r\nUpgrade: websocket\r\n",
    b"Connection: Upgrade\r\nUpgrade: \xff\r\n",
    b"Connection: close\r\nTE: trailers\r\nTrailer: x\r\n",
    b"Range: bytes=0-0\r\nIf-None-Match: *\r\nIf-Match: x\r\n",
    b"Ratekeeper-Unavailable: 1\r\nRatekeeper-Token: x\r\nRatekeeper-Lease: x\r\n",
    b"X-Envoy-Internal: true\r\nX-Envoy-Max-Retries: 0\r\nGrpc-Timeout: 1n\r\n",
    b"X-Api-Key: a\r\n b\r\n",
    b"X-Api-Key: \x01\x7f\xff\r\n",
    b"X-Api-Key: ratekeeper.lease\r\n",
    b"X-Forwarded-For: \xff,,\r\n",
    b"X(y): z\r\n",
    b": z\r\n",
    b"a: b\r\n" * 95,
    b"a: b\r\n" * 5000,
    b"X-Big: " + b"a" * 15_000 + b"\r\n",
    b"X-Big: " + b"a" * 1_040_000 + b"\r\n",
]


@pytest.mark.parametrize("name", ALL)
def test_no_target_or_header_gets_past_a_spent_limit(start, site, name):
    http = start(name)
    assert statuses(http, "/login") == [200, 200, 429]

    found = {each: raw_status(http, each) for each in TARGETS}
    found |= {each[:60]: raw_status(http, b"/login", each) for each in HEADERS}

    assert {sent: status for sent, status in found.items() if status and status < 400} == {}
    assert len(site.seen) == 2
    assert found[b"*/../login"] == (429 if name == "haproxy" else 400)


def test_a_caddyfile_that_forwards_opaque_targets_reaches_no_other_route(start, site):
    http = start("caddy", lambda text: re.sub(r".*@opaque.*", "", text))

    assert (raw_status(http, b"x:*livez/../login"), site.seen) == (400, [])


@pytest.mark.parametrize("name", ALL)
def test_the_applications_own_ratelimit_headers_stay(start, name):
    headers = start(name).get("/login").headers
    names = ['"own"'] if name == "traefik" else ['"login"', '"own"']

    for header in "ratelimit", "ratelimit-policy":
        items = headers.get_list(header, split_commas=True)
        assert sorted(each.split(";")[0] for each in items) == names


@pytest.mark.parametrize("name", RELEASING)
def test_the_longest_lease_comes_back(start, db, name):
    http = start(name)
    db.config_resetstat()
    keys = [("x-api-key", f"key-{n}") for n in range(14 if name == "envoy" else 15)]
    reply = http.get("/pools", headers=keys)  # Envoy's joined header is one more value.

    assert reply.headers["ratelimit"].count('"pool') == 1
    wait_until(lambda: db.dbsize() == 0)
    assert db.info("commandstats")["cmdstat_zrem"]["calls"] >= 15 * POOLS == 255


@pytest.fixture
def with_pages(tmp_path):
    """Makes a change that adds settings to nginx's server, or to the block around it."""
    pages = tmp_path / "pages"
    pages.mkdir()
    (pages / "oops.html").write_text("oops")

    def with_pages(settings, outside=False):
        location = f"location = /oops.html {{ root {pages}; }}"
        server = f"{settings}\nserver {{\n" if outside else f"server {{\n{settings}\n"
        return lambda text: text.replace("server {\n", f"{server}{location}\n")

    return with_pages


@pytest.mark.parametrize("outside", [False, True], ids=["server", "http"])
def test_nginx_keeps_the_sites_error_pages_and_leaks_no_slot_to_them(
    start, with_pages, db, outside
):
    settings = "error_page 413 502 /oops.html; client_max_body_size 5;"
    http = start("nginx", with_pages(settings, outside), down=[9000])
    pages = []
    for _ in range(3):
        pages.append(http.get("/export"))
        wait_until(lambda: db.dbsize() == 0)
    pages.append(http.post("/", content="too long"))

    assert [(each.status_code, each.text) for each in pages] == [(502, "oops")] * 3 + [
        (413, "oops")
    ]
    assert statuses(http, "/login") == [502, 502, 429]


def test_nginx_shows_the_sites_403_page_only_for_the_sites_own_denials(start, with_pages):
    pages = with_pages("error_page 403 /oops.html;")
    http = start("nginx", lambda text: pages(text).replace("@app {", "@app { deny all;"))
    replies = [http.get("/login") for _ in range(3)]

    assert [(each.status_code, each.text == "oops") for each in replies] == [
        *[(403, True)] * 2,
        (429, False),
    ]


@pytest.mark.parametrize("target", ["/oops.html", "/missing"])
def test_nginx_leaks_no_slot_when_the_application_redirects(start, with_pages, db, target):
    pages = with_pages("location /missing { return 404; }")
    reply = start("nginx", pages).get("/export", headers={"x-redirect": target})

    assert reply.status_code == (200 if target == "/oops.html" else 404)
    assert reply.headers["ratelimit"] == '"one";r=0;a=0'
    wait_until(lambda: db.dbsize() == 0)


@pytest.mark.parametrize("page", ["/oops.html", "@app"])
def test_no_error_page_of_the_site_lets_a_request_past_nginx(start, with_pages, site, page):
    pages = with_pages(
        f"error_page 403 429 500 502 503 504 = {page};"
        "recursive_error_pages on; proxy_intercept_errors on;"
    )
    closed = start("nginx", lambda text: re.sub(*FAIL_CLOSED["nginx"], pages(text)), down=[8080])
    usual = start("nginx", pages)

    assert statuses(closed, "/login") == [503] * 3
    assert statuses(usual, "/login") == [200, 200, 429]
    assert usual.get("/closed").text == "later"
    assert len(site.seen) == 2


@pytest.mark.parametrize("level", ["location", "server"])
def test_nginx_runs_the_sites_own_auth_request_after_the_check(start, service, site, db, level):
    [block] = code_blocks("docs/gateway-reference.md", "nginx")
    if level == "server":
        block = "auth_request /_auth;\n" + block.replace("auth_request /_auth;", "")
    http = start("nginx", lambda text: re.sub(r"(?s)location @app {.*?}", lambda _: block, text))
    user, before = {"cookie": "user=kim"}, metric(service, "requests_total")

    assert statuses(http, "/login", 1) + statuses(http, "/login", 2, headers=user) == [
        401,
        200,
        429,
    ]
    assert (site.seen, metric(service, "requests_total")) == ([("/login", "kim")], before + 3)
    assert http.get("/closed").text == "later"
    assert statuses(http, "/export") == [401] * 3
    assert statuses(http, "/export", headers=user) == [200] * 3


def test_caddy_fails_open_only_for_a_failed_check(start, site):
    # Authentication refuses by raising such an error, which `handle_errors` also sees.
    guarded = "route {\n\t\terror /private 401\n\t\terror /paused 503\n"
    http = start(
        "caddy",
        lambda text: text.replace("route {\n", guarded).replace(
            "(app) {\n", "(app) {\n\terror /admin 403\n"
        ),
        down=[8080],
    )

    found = [http.get(each).status_code for each in ("/private", "/paused", "/admin", "/")]
    # An error within `handle_errors` still refuses, but with the status of the first error.
    assert (found, site.seen) == ([401, 503, 502, 200], [("/", None)])
