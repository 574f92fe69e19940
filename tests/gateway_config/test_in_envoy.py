"""What `ratekeeper gateway` prints, in a real Envoy."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest
import trustme
import yaml

from harness.gateways import gateway
from harness.processes import wait_until
from tests.application import Application
from tests.examples.test_gateways import coming_from
from tests.gateway_config.istio import patched, plain_proxy
from tests.gateway_config.printed import manager_of, printed

RULES = """
domain: "100% né: #1"
trusted_proxies: [127.0.0.1]
client_ip_header: X-Visitor
access: [{deny: 192.0.2.66}]
limits:
  - {name: header, when: {path: /header}, per: "header:X-%Team%", rate: 1/d, response: 418}
  - {name: cookie, when: {path: /cookie}, per: "cookie:id", rate: 1/d}
  - {name: query, when: {path: /query}, per: "query:id", rate: 1/d}
  - {name: user, when: {path: /user}, per: user, rate: 1/d}
  - {name: address, when: {path: /address}, per: client_ip, rate: 1/d}
  - {name: slot, when: {path: /slot}, concurrency: 1}
  - {name: misses, when: {path: /miss}, rate: 1/d, count_on: 404}
  - {name: output, when: {path: /chat}, rate: 100/d, counts: output}
"""


def pasted(parts):
    """Put the output of --parts into a configuration, as its comments say."""
    proxy, parts = plain_proxy(), yaml.safe_load(parts)
    manager_of(proxy).update(parts["http_connection_manager"])
    manager_of(proxy)["http_filters"][:0] = parts["http_filters"]
    proxy["static_resources"]["clusters"] += parts["clusters"]
    return yaml.safe_dump(proxy)


FORMS = {
    "envoy": str,
    "envoy --parts": pasted,
    "istio": lambda text: patched(text, "GATEWAY"),
    "istio --sidecar --namespace a --selector b=c": lambda text: patched(text, "SIDECAR_INBOUND"),
}


@pytest.fixture(scope="module")
def app():
    with closing(Application()) as app:
        yield app


@pytest.fixture(scope="module")
def envoy(program, app, tmp_path_factory):
    """Starts an Envoy with what one form of the command prints for some rules."""

    @contextmanager
    def envoy(form, rules, service, *options, host="127.0.0.1"):
        folder = tmp_path_factory.mktemp("envoy")
        (folder / "rules.yaml").write_text(rules)
        text, _ = printed(*form.split(), folder / "rules.yaml", f"--service={host}:8081", *options)
        config, ports = FORMS[form](text), {9000: app.server_port, 8081: service.grpc_port}
        with ExitStack() as stack:
            url = stack.enter_context(gateway(program("envoy"), folder, ports, lambda _: config))
            yield stack.enter_context(httpx.Client(base_url=url, timeout=30))

    return envoy


@pytest.fixture(scope="module", params=FORMS)
def shared_envoy(request, envoy, shared_instance):
    with envoy(request.param, RULES, shared_instance, "--attribute=user=header:X-User") as http:
        yield http


@pytest.fixture
def http(shared_envoy, db):
    return shared_envoy


def statuses(http, path, header, values):
    return [http.get(path, headers={header: each}).status_code for each in values]


def test_each_value_of_an_attribute_has_its_own_bucket(http):
    assert statuses(http, "/header", "x-%team%", "aab") == [200, 418, 200]
    assert statuses(http, "/cookie", "cookie", ["id=a", "x=1; id=a", "id=b"]) == [200, 429, 200]
    assert statuses(http, "/user", "x-user", "aab") == [200, 429, 200]
    assert [http.get(f"/query?id={each}").status_code for each in "aab"] == [200, 429, 200]


@pytest.mark.parametrize("header", ["x-forwarded-for", "x-visitor"])
def test_only_a_trusted_proxy_names_the_client(http, header):
    clients = ["192.0.2.1", "192.0.2.1", "192.0.2.2", "192.0.2.66"]

    assert statuses(http, "/address", header, clients) == [200, 429, 200, 403]
    with coming_from("127.0.0.2", http) as stranger:
        assert statuses(stranger, "/address", header, clients) == [200, 429, 429, 429]


def test_an_end_user_cannot_list_the_hops(http):
    assert statuses(http, "/address", "ratekeeper-hops", ["192.0.2.1", "192.0.2.2"]) == [200, 429]


def test_a_slot_is_held_until_the_response_ends(http, app, db):
    app.proceed.clear()
    app.waiting.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(http.get, "/slot?slow")
        wait_until(lambda: app.waiting)
        refused = http.get("/slot")
        app.proceed.set()

    assert refused.status_code == 429
    wait_until(lambda: db.dbsize() == 0)
    assert http.get("/slot").status_code == 200


def test_statuses_and_costs_are_counted(http):
    assert statuses(http, "/miss", "x-answer-status", ["200", "200", "404"]) == [200, 200, 404]
    answer = http.get("/chat", headers={"x-answer-ratekeeper-cost": "output=500"})

    assert "ratekeeper-cost" not in answer.headers
    wait_until(lambda: [http.get(path).status_code for path in ("/miss", "/chat")] == [429, 429])


ONE_FOR_ALL = "domain: shop\nlimits: [{name: all, rate: 1/d}]"
TOKEN = '5%REQ(x)% "#'


@pytest.mark.parametrize(
    ("host", "option"), [("127.0.0.1", f"--token={TOKEN}"), ("localhost", "--token-variable=PASS")]
)
def test_a_token_and_mutual_tls(envoy, serve, tmp_path, monkeypatch, host, option):
    authority, ca, both = trustme.CA(), tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(both)
    own = "--tls-cert", both, "--tls-key", both
    service = serve(ONE_FOR_ALL, *own, "--tls-client-ca", ca, "--token", TOKEN)
    monkeypatch.setenv("PASS", TOKEN)
    options = *own, "--tls-ca", ca, option, "--fail-closed"

    with envoy("envoy", ONE_FOR_ALL, service, *options, host=host) as http:
        first = http.get("/", headers={"x-answer-ratekeeper-cost": "output=1"})
        assert [first.status_code, http.get("/").status_code] == [200, 429]
        assert "ratekeeper-cost" not in first.headers
    with envoy("envoy", ONE_FOR_ALL, service, *options, "--tls-name=other", host=host) as http:
        assert http.get("/").status_code == 500


DESCRIPTORS = """
domain: edge
descriptors:
  - key: generic_key
    value: "%REQ(x)% 5%"
    descriptors: [{key: api_key, rate_limit: {rate: 1/d, response: 418}}]
  - {key: remote_address, rate_limit: {rate: 3/d}}
"""


def test_a_file_with_descriptors(envoy, serve):
    with envoy("envoy", DESCRIPTORS, serve(DESCRIPTORS), "--attribute=api_key=header:K") as http:
        assert statuses(http, "/", "k", "aab") == [200, 418, 200]
        last, refused = http.get("/"), http.get("/")

    assert (last.headers["x-ratelimit-remaining"], refused.status_code) == ("0", 429)
    assert int(refused.headers["retry-after"]) > 0
