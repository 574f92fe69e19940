"""docs/admin-api.yaml and docs/admin-api.md, against the real server."""

import json
import os
import subprocess

import httpx
import pytest
import yaml
from jsonschema import Draft202012Validator

from harness.processes import ROOT
from ratekeeper_server.control.accounts import (
    AccountChange,
    AccountImport,
    AccountPage,
    AccountRemoval,
)
from ratekeeper_server.control.callers import Caller
from ratekeeper_server.control.counters import Reset
from ratekeeper_server.control.override_removal import Removal
from ratekeeper_server.control.overrides import NewOverride, Search
from ratekeeper_server.control.records import Import, Page
from ratekeeper_server.control.usage import UsagePage
from tests.accounts import KEY, RULES
from tests.docs import code_blocks


def resolved(node):
    """Return the node with its references put in place."""
    if isinstance(node, list):
        return list(map(resolved, node))
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        _, _, kind, name = node["$ref"].split("/")
        return resolved(SPEC["components"][kind][name])
    # A field that the file does not mention must fail the test, though clients may ignore one.
    closed = {"additionalProperties": False} if "properties" in node else {}
    return closed | {key: resolved(each) for key, each in node.items()}


SPEC = yaml.safe_load((ROOT / "docs/admin-api.yaml").read_text())
OPERATIONS = {
    path.removeprefix("/api/"): resolved(each["post"]) for path, each in SPEC["paths"].items()
}
BODIES = {
    name: each["requestBody"]["content"]["application/json"] for name, each in OPERATIONS.items()
}


def call(service, name, body, **headers):
    """Return the status and the answer, which must be as the file describes it."""
    response = httpx.post(
        f"http://{service.admin}/api/{name}", json=body, headers=headers, timeout=30
    )
    responses = OPERATIONS[name]["responses"]
    kind = response.headers["content-type"].partition(";")[0]
    schema = responses.get(str(response.status_code), responses["default"])["content"][kind][
        "schema"
    ]
    answer = response.json() if kind == "application/json" else response.text
    Draft202012Validator.check_schema(schema)
    Draft202012Validator(schema).validate(answer)
    return response.status_code, answer


def test_every_example_is_answered_as_described(service):
    answers = {}
    for name, body in BODIES.items():
        Draft202012Validator(body["schema"]).validate(body["example"])
        status, answers[name] = call(service, name, body["example"])
        assert (status, OPERATIONS[name]["operationId"]) == (200, name), answers[name]

    assert [each["limits"][0]["used"] for each in answers["usage"]["accounts"]] == [3, 3]
    assert answers["override_list"]["overrides"][0]["terms"] == "block; then rate 2000000/month"
    assert answers["account_remove"] == answers["override_remove"] == {"removed": 1}


def test_every_operation_is_described(service):
    error = httpx.post(f"http://{service.admin}/api/", json={}).json()["error"]
    assert set(error.partition("use one of ")[2].split(", ")) == {*OPERATIONS, "overview"}


@pytest.mark.parametrize(
    ("name", "model"),
    {
        "account_set": AccountChange,
        "account_import": AccountImport,
        "account_list": AccountPage,
        "account_remove": AccountRemoval,
        "usage": UsagePage,
        "override_set": NewOverride,
        "override_import": Import,
        "override_list": Page,
        "override_search": Search,
        "override_remove": Removal,
        "inspect": Caller,
        "reset": Reset,
    }.items(),
)
def test_every_field_is_described_and_no_other_is_taken(service, name, model):
    assert set(BODIES[name]["schema"]["properties"]) == set(model.model_fields)
    status, answer = call(service, name, BODIES[name]["example"] | {"dryrun": True})
    assert status == 400 and "dryrun" in answer["error"]


def test_errors_are_as_described(serve, proxy):
    service = serve(RULES, "--admin-token", "t0ken", redis=proxy.url)
    good, token = BODIES["account_set"]["example"], {"Authorization": "Bearer t0ken"}
    bad = {"domain": "saas", "attributes": {KEY: "k2", "billing_day": 32}}

    assert call(service, "account_set", good)[0] == 401
    assert call(service, "account_set", good, **token, **{"Sec-Fetch-Site": "cross-site"})[0] == 403
    assert call(service, "account_set", good | {"domain": "other"}, **token)[0] == 404
    assert call(service, "account_set", good | {"domain": "x" * 2**20}, **token)[0] == 413
    status, answer = call(service, "account_import", {"records": [good, bad]}, **token)
    assert (status, answer["position"]) == (400, 1)
    assert call(service, "account_list", {}, **token)[1]["accounts"] == []
    proxy.close()
    assert call(service, "account_set", good, **token)[0] == 503


def test_the_guides_calls_work(service, program):
    program("curl")
    script = code_blocks("docs/admin-api.md", "sh")[0].replace("127.0.0.1:6070", service.admin)
    script = script.replace("\napi ", "\necho; api ")
    env = os.environ | {"no_proxy": "127.0.0.1"}
    done = subprocess.run(["sh", "-ec", script], capture_output=True, check=True, env=env)

    _, upgraded, _, _, inspected, _, removed = map(json.loads, done.stdout.strip().splitlines())
    assert upgraded["account"]["attributes"] == {"org": "acme", "plan": "pro"}
    assert (inspected["limits"][0]["size"], removed) == (2_000_000, {"removed": 1})
