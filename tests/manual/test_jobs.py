"""The tutorial and the job pages, followed from their own text."""

import json
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from harness.processes import ROOT, wait_until
from tests.docs import code_blocks
from tests.examples.test_gateways import coming_from
from tests.examples.test_gateways_reporting import listed
from tests.examples.test_real_envoy import bearer, in_base64
from tests.manual.reader import Reader


@pytest.fixture
def open_page(db, program, stack, tmp_path_factory):  # `db` keeps a test clear of midnight.
    def open_page(name, *programs, change=lambda text: text):
        text = change((ROOT / "docs" / name).read_text())
        folder = tmp_path_factory.mktemp("page")
        return Reader(text, folder, stack, [program(each) for each in programs])

    return open_page


def test_the_tutorial(open_page):
    page = open_page("tutorial.md")
    page.skip(until="## Write a limit")
    page.follow()


def test_a_gateway_refuses_the_sixth_login(open_page):
    open_page("gateways.md", "envoy").follow(until="## Your own gateway")


def test_a_generated_envoy_limits_by_a_jwt_claim(open_page):
    key = b"k" * 32
    page = open_page("gateways.md", "envoy", change=lambda text: text.replace("100/h", "2/h"))
    page.skip(until="## Limiting by a JWT claim")
    page.follow(until="| other gateways")
    page.save("jwks.json", json.dumps({"keys": [{"kty": "oct", "k": in_base64(key)}]}))
    [verifier] = [each for each in code_blocks("docs/gateways.md", "yaml") if "jwks" in each]
    verifier = verifier.replace("/etc/envoy/", "")
    config = re.sub(
        r"( +)- name: envoy.filters.http.ratelimit\n",
        lambda limiter: textwrap.indent(verifier, limiter[1]) + limiter[0],
        page.read("envoy.yaml"),
    )
    page.save("envoy.yaml", config)
    page.start("ratekeeper serve users.yaml --redis embedded", 8080)
    page.start(f"python examples/login/app.py {page.ports[9000]}", 9000)
    page.start("envoy -c envoy.yaml", 10000)
    http = page.http(10000)

    def status(user, key=key):
        headers = {"authorization": bearer(user, key), "x-verified-user": "another"}
        return http.get("/", headers=headers).status_code

    assert [status("kim", b"wrong") for _ in range(3)] == [401] * 3
    assert [status(user) for user in ("kim", "kim", "kim", "lee")] == [200, 200, 429, 200]


def log_in(http, name, password="wrong"):
    return http.post(f"/users/{name}/login", data={"password": password})


def test_a_users_login_shuts_after_five_wrong_passwords(open_page):
    page = open_page("login.md", "envoy")
    page.follow(until="## How it works")
    http = page.http(10000)

    with coming_from("127.0.0.2", http) as elsewhere, ThreadPoolExecutor(20) as pool:
        refused = log_in(elsewhere, "%4Bim", "sesame")
        guesses = sorted(pool.map(lambda _: log_in(elsewhere, "lee").status_code, range(20)))

    assert refused.status_code == 429
    assert int(refused.headers["retry-after"]) == pytest.approx(900, abs=30)
    assert guesses == [401] * 5 + [429] * 15


def test_an_address_is_stopped_for_guessing_widely_or_scanning(open_page):
    page = open_page("login.md", "envoy")
    page.follow(until="```console")
    http = page.http(10000)
    guesses = [log_in(http, f"user{n}").status_code for n in range(29)]
    assert log_in(http, "lee", "swordfish").status_code == 200
    guesses += [log_in(http, name).status_code for name in ("one", "more")]
    assert guesses == [401] * 30 + [429]

    assert [http.get(f"/{n}.php").status_code for n in range(20)] == [404] * 20
    assert int(http.get("/").headers["retry-after"]) == pytest.approx(600, abs=30)
    with coming_from("127.0.0.2", http) as elsewhere:
        assert elsewhere.get("/").status_code == 200


def test_an_application_counts_the_failed_logins_of_its_form(open_page):
    page = open_page("login.md")
    page.skip(until="## If the name is in a form")
    page.follow()
    page.start("ratekeeper serve logins.yaml --redis embedded", 8080)
    passwords = ["a", "sesame", *"bcdef", "sesame"]
    tries = f"from logins import log_in; print(*[log_in('kim', each) for each in {passwords}])"

    assert page.run(f'python -c "{tries}"') == "401 200 401 401 401 401 401 429\n"


def test_each_customer_gets_the_quota_of_its_plan(open_page):
    page = open_page("plans.md", "nginx")
    page.follow(until="nginx knows only")
    http, api = page.http(10000), page.http(8080)

    def wait_for_pro(key):
        attributes = [{"name": "header:x-api-key", "value": key}]
        look = {"domain": "shop", "attributes": attributes, "cost": 0}
        wait_until(
            lambda: (
                int(api.post("/ratekeeper.v1.Limiter/Check", json=look).json()["limit"]["count"])
                > 1000
            )
        )

    def get(key, **headers):
        return http.get("/items", headers={"x-api-key": key, **headers})

    page.run("ratekeeper account set shop header:x-api-key=typo org=hooli plan=por")
    page.follow(until="```console")
    wait_for_pro("acme-batch")
    page.follow(until="An upgrade")

    assert listed(get("typo")) == {"monthly": 999, "burst": 59}
    assert listed(get("initech-web", plan="pro", org="acme", cookie="plan=pro"))["monthly"] == 998
    assert [listed(get(key, plan="pro"))["monthly"] for key in ("made", "up")] == [999, 998]

    items = get("acme-web").headers.get_list("ratelimit", split_commas=True)
    [seconds] = [int(each.split(";")[2][2:]) for each in items if "monthly" in each]
    assert (datetime.now(UTC) + timedelta(seconds=seconds, hours=12)).day == 17

    page.follow(until="## How it works")
    wait_for_pro("initech-web")
    assert listed(get("initech-web"))["monthly"] == 999_997


def test_a_budget_is_reserved_and_then_settled(open_page):
    page = open_page("budgets.md")
    page.follow(until="The answer had")
    proxy = page.http(8000)
    proxy.headers["authorization"] = "Bearer k1"
    # A hold ends just after its response.
    wait_until(lambda: all(each["used"] < 7800 for each in proxy.get("/v1/usage").json()))
    page.follow(until="## Reserve, then settle")


@pytest.mark.parametrize(("name", "example"), [("login", "login"), ("budgets", "llm-proxy")])
def test_quoted_limits_are_the_examples_own(name, example):
    quoted = yaml.safe_load(code_blocks(f"docs/{name}.md", "yaml")[0])
    limits = yaml.safe_load((ROOT / "examples" / example / "rules.yaml").read_text())["limits"]

    assert [each for each in limits if each in quoted] == quoted


def test_two_workers_call_a_vendor(open_page):
    page = open_page("vendors.md", change=lambda text: text.replace("60/m", "600/m"))
    page.follow(until="## With asyncio")

    assert "(inline) 600/m" in page.run("ratekeeper limits")


def test_the_charts_values_are_checked_without_a_cluster(open_page):
    open_page("kubernetes.md", "helm").follow(until="The rest of this page")


def test_the_peers_rules_and_variables_are_served(open_page):
    open_page("migrating.md").follow(until="## Your own deployment")


def test_the_person_on_call_lets_a_user_back_in(open_page):
    page = open_page("on-call.md")
    page.follow(until="## Helping")
    commands = re.findall(r"`(ratekeeper .*)` \|$", page.skip(until="## When the service"), re.M)
    assert len(commands) > 5
    for command in commands:
        page.run(command)
    page.follow()
