"""The rule files in examples/rules and in the docs do what they say."""

import json
import re
import shlex
import subprocess

import jsonschema
import pytest
import yaml

from harness.processes import ROOT
from ratekeeper.v1.limiter_pb2 import Decision
from ratekeeper_server.rules.files.schema import json_schema
from ratekeeper_server.rules.loader import load
from tests.admin import run
from tests.calls import at_once, check, check_many, check_request, on_lease, settle
from tests.docs import code_blocks

RULES = ROOT / "examples/rules"
PAGES = ["README.md", *(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]
TEXTS = {path.name: path.read_text() for path in RULES.iterdir()} | {
    f"{page} {number}": block
    for page in PAGES
    for number, block in enumerate(code_blocks(page, "yaml"))
    if re.match(r"(#.*\n)?domain:", block)
}


def passed(decisions):
    return sum(each.allowed for each in decisions)


def test_the_schema_is_up_to_date():
    assert (ROOT / "docs/rules.schema.json").read_text() == json_schema(), "run `make generated`"


@pytest.mark.parametrize("name", sorted(TEXTS))
def test_rules_load_and_fit_the_schema(write, name):
    write("192.0.2.0/24", "blocked.txt")
    assert not load([write(TEXTS[name])]).warnings
    jsonschema.validate(yaml.safe_load(TEXTS[name]), json.loads(json_schema()))


def test_the_schema_catches_a_typo():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            {"domain": "d", "limits": [{"name": "n", "rat": "1/s"}]}, json.loads(json_schema())
        )


def test_the_readmes_call(service):
    [session] = [each for each in code_blocks("README.md", "console") if "/check" in each]
    command, *answer = session.splitlines()
    command = command[2:].replace("127.0.0.1:8080", f"127.0.0.1:{service.http_port}")

    assert subprocess.check_output(command, shell=True, text=True).strip().splitlines() == answer


def test_login(service):
    tries = at_once(service, 7, "method=POST path=/login client_ip=192.0.2.1", domain="login")

    assert [each.allowed for each in tries] == [True] * 5 + [False] * 2
    assert (tries[-1].reason, tries[-1].retry_after_ms) == (Decision.BANNED, 900_000)
    assert check(service, "method=GET path=/login client_ip=192.0.2.1", domain="login").allowed


def test_api_key(service):
    for key in "header:x-api-key=a", "header:X-API-KEY=b", "":
        assert passed(at_once(service, 30, f"path=/api/items {key}", domain="api")) == 20


def test_route(service):
    checks = [
        check_request(f"path=/search client_ip=192.0.2.{n}", domain="route") for n in range(40)
    ]

    assert passed(check_many(service, checks)) == 30


@pytest.mark.parametrize(
    ("path", "delays"),
    [
        ("/strict", [0]),
        ("/queued", [0, 1000, 2000, 3000]),
        ("/nodelay", [0] * 4),
        ("/download/a", [0]),
    ],
)
def test_nginx_style(service, path, delays):
    five = at_once(
        service, 5, f"path={path} client_ip=192.168.1.9", domain="nginx-style", hold=True
    )

    assert [each.delay_ms for each in five if each.allowed] == delays


def test_nginx_style_access(service):
    addresses = "192.168.1.2", "192.168.1.200", "10.0.0.1"
    decisions = [check(service, f"client_ip={each}", domain="nginx-style") for each in addresses]

    assert [each.response.status for each in decisions] == [403, 0, 403]


def test_haproxy_style(service):
    burst = at_once(service, 30, "path=/ client_ip=192.0.2.1", domain="haproxy-style")
    assert (passed(burst), burst[-1].counts_refusals) == (20, True)

    signup = at_once(service, 4, "path=/signup client_ip=192.0.2.2", domain="haproxy-style")[-1]
    assert (signup.response.status, signup.response.headers[0].value) == (302, "/challenge")
    assert check(
        service, "path=/admin.php client_ip=192.0.2.3", domain="haproxy-style"
    ).response.drop


def test_stack(service):
    def hold(attributes):
        return check_request(attributes, domain="stack", hold=True)

    one_user = check_many(service, [hold("user=0")] * 25)
    assert (passed(one_user), one_user[-1].limit.name) == (20, "user-concurrency")

    ordinary = check_many(service, [hold(f"user={n}") for n in range(1, 71)])
    assert (passed(ordinary), ordinary[-1].response.status) == (60, 503)
    assert (
        passed(check_many(service, [hold(f"user=c{n} priority=critical") for n in range(30)])) == 20
    )

    assert on_lease(service, "Release", ordinary[0].lease)
    assert [
        each.allowed
        for each in check_many(service, [hold("user=a"), hold("user=b priority=critical")])
    ] == [False, True]


def test_llm_budget(service):
    def left():
        return check(service, "user=kim", domain="llm", cost=10_001).limit.remaining

    first = check(service, "user=kim", domain="llm", cost=8000, estimate=True)
    assert (first.limit.name, first.limit.remaining) == ("requests", 59)
    assert not check(service, "user=kim", domain="llm", cost=8000).allowed

    assert [settle(service, first.receipt, 1000) for _ in range(2)] == [True, False]
    assert left() == pytest.approx(9000, abs=50)
    assert check(service, "user=kim", domain="llm", cost=0).limit.remaining == 59


def test_the_readmes_commands(service):
    commands = re.findall(r"^\.venv/bin/ratekeeper (.*)$", (ROOT / "README.md").read_text(), re.M)
    assert commands

    for command in commands:
        done = run(service, "", *shlex.split(command))
        assert done.returncode == 0, (command, done.stderr)


def test_the_documented_line_imports_an_override(service):
    [line] = code_blocks("docs/commands.md", "json")

    assert run(service, "override import -", input=line).stdout == "Imported 1.\n"
