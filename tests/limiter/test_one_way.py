"""Every interface gives the same verdicts, since all come the same way."""

import json
import socket
from collections import Counter

import httpx
import pytest

from harness import wire
from ratekeeper.v1.limiter_pb2 import CheckRequest, Decision
from ratekeeper_server.rpc import spop
from tests import command_line
from tests.admin import result
from tests.calls import OK, api, ask, descriptor, metric

RULES = """
domain: test
trusted_proxies: [10.0.0.0/8]
client_ip_header: CF-Connecting-IP
access: [{deny: 203.0.113.0/24}, {exempt: 198.51.100.0/24}]
limits:
  - {name: login, when: {method: POST, path: /login}, per: client_ip, rate: 1/d}
  - {name: api, when: {path: /api/*}, unless: {path: /api/ping}, per: "header:X-Api-Key", rate: 1/d}
  - {name: reset, when: {path: /reset}, per: "query:email", ignore_case: true, rate: 1/d}
  - {name: bearer, when: {host: "*.shop.test"}, per: "header:Authorization", rate: 1/d}
  - {name: chain, when: {path: /chain}, per: "header:X-Forwarded-For", rate: 1/d}
  - {name: trial, rate: 1/d, shadow: true}
"""
ALLOWED, REFUSED, DENIED = 200, 429, 403
MANY_KEYS = ",".join(map(str, range(20)))
# Each row has a request, the limits that it meets, and its verdict after the rows before it.
CASES = [
    ("POST /login", "192.0.2.1", {}, "login", ALLOWED),
    ("POST //LOGIN/?a=1", "192.0.2.1", {}, "login", REFUSED),
    ("GET /login", "192.0.2.1", {}, "", ALLOWED),
    ("POST /login", "10.0.0.1", {"cf-connecting-ip": "2001:db8::1"}, "login", ALLOWED),
    ("POST /login", "10.0.0.2", {"cf-connecting-ip": "2001:db8::2"}, "login", REFUSED),
    ("POST /login", "192.0.2.1", {"cf-connecting-ip": "192.0.2.77"}, "login", REFUSED),
    ("POST /login", "203.0.113.5", {}, None, DENIED),
    ("POST /login", "198.51.100.5", {}, None, ALLOWED),
    ("GET /api/a", "192.0.2.1", {"x-api-key": "k1"}, "api", ALLOWED),
    ("GET /api/b", "192.0.2.2", {"x-api-key": "k1"}, "api", REFUSED),
    ("GET /api/ping", "192.0.2.2", {"x-api-key": "k1"}, "", ALLOWED),
    ("GET /api/PING", "192.0.2.2", {"x-api-key": "k1"}, "api", REFUSED),
    ("GET /api/a", "192.0.2.2", {"x-api-key": MANY_KEYS}, None, REFUSED),
    ("OPTIONS /api/a", "192.0.2.3", {}, "api", ALLOWED),
    ("OPTIONS /api/a", "192.0.2.4", {}, "api", ALLOWED),
    ("OPTIONS /api/a", "192.0.2.4", {}, "api", REFUSED),
    ("GET /reset?email=a@example.org", "192.0.2.1", {}, "reset", ALLOWED),
    ("GET /reset?email=A%40example.org+", "192.0.2.2", {}, "reset", REFUSED),
    ("GET /", "192.0.2.1", {"host": "a.shop.test", "authorization": "Bearer k"}, "bearer", ALLOWED),
    (
        "GET /",
        "192.0.2.2",
        {"host": "B.shop.test:1", "authorization": "bearer k"},
        "bearer",
        REFUSED,
    ),
    ("GET /chain", "192.0.2.1", {}, "chain", ALLOWED),
    ("GET /chain", "192.0.2.2", {}, "chain", ALLOWED),
    ("GET /chain", "192.0.2.2", {}, "chain", REFUSED),
]
VERDICTS = [verdict for *_, verdict in CASES]


def attributes_of(case):
    line, address, headers, _, _ = case
    method, path = line.split()
    found = {"method": method, "path": path, "client_ip": address, "host": "shop.test"}
    for name, value in {**headers, "x-forwarded-for": address}.items():
        found[name if name == "host" else f"header:{name}"] = value
    return found


REQUESTS = list(map(attributes_of, CASES))


def headers_of(attributes):
    return {name[7:]: value for name, value in attributes.items() if name.startswith("header:")}


def words_of(attributes):
    return [f"{name}={value}" for name, value in attributes.items()]


def by_envoy(service, attributes):
    reply = ask(service, *map(descriptor, attributes.items()))
    return (
        ALLOWED if reply.overall_code == OK else dict(reply.dynamic_metadata).get("status", REFUSED)
    )


def by_json(service, attributes):
    descriptors = [{"entries": [{"key": k, "value": v}]} for k, v in attributes.items()]
    reply = httpx.post(f"{service.http}/json", json={"domain": "test", "descriptors": descriptors})
    return reply.json().get("dynamicMetadata", {}).get("status", reply.status_code)


def forwarded(service, route, attributes):
    own = {"method": attributes["method"], "host": attributes["host"], "uri": attributes["path"]}
    headers = headers_of(attributes) | {f"x-forwarded-{name}": value for name, value in own.items()}
    return httpx.get(f"{service.http}/{route}/test", headers=headers)


def by_check(service, attributes):
    return forwarded(service, "check", attributes).status_code


def by_auth_request(service, attributes):
    return int(
        forwarded(service, "auth_request", attributes).headers.get("ratekeeper-refusal", ALLOWED)
    )


def by_spoe(service, attributes):
    headers = {"host": attributes["host"], **headers_of(attributes), "": ""}
    arguments = {
        name.encode(): attributes[name].encode() for name in ("method", "path", "client_ip")
    }
    arguments[b"headers"] = b"".join(
        spop.text(each.encode()) for pair in headers.items() for each in pair
    )
    with socket.create_connection(("127.0.0.1", service.spoe_port), 10) as haproxy:
        haproxy.sendall(wire.spop_notice({b"domain": b"test", **arguments}))
        with haproxy.makefile("rb") as replies:
            answer = replies.read(int.from_bytes(replies.read(4)))
    _, is_refused, status = answer.partition(b"\x06status\x03")
    return spop.read_varint(status, 0)[0] if is_refused else b"\x05allow" in answer and ALLOWED


def by_api(service, attributes):
    listed = [{"name": name, "value": value} for name, value in attributes.items()]
    decision = api(service, "Check", CheckRequest(domain="test", attributes=listed), Decision)
    return ALLOWED if decision.allowed else decision.response.status


def by_connect(service, attributes):
    listed = [{"name": name, "value": value} for name, value in attributes.items()]
    url = f"{service.http}/ratekeeper.v1.Limiter/Check"
    decision = httpx.post(url, json={"domain": "test", "attributes": listed}).json()
    return ALLOWED if decision["allowed"] else decision["response"]["status"]


def by_command(service, attributes):
    found = result(service, "check test", *words_of(attributes))
    return ALLOWED if found["allowed"] else DENIED if found["reason"] == "denied" else REFUSED


@pytest.mark.parametrize(
    "by", [by_envoy, by_json, by_check, by_auth_request, by_spoe, by_api, by_connect, by_command]
)
def test_the_service_gives_the_verdicts_and_counts_them(service, by):
    before = [metric(service, name) for name in ("denied_total", "too_large_total")]

    assert [by(service, each) for each in REQUESTS] == VERDICTS
    assert [metric(service, name) - 1 for name in ("denied_total", "too_large_total")] == before


def test_explain_names_the_limits(write):
    def explained(attributes):
        found = command_line.run_json("explain", write(RULES), "test", *words_of(attributes))
        names = [each["limit"] for each in found["matched"]]
        return " ".join(names[:-1]) if names else None

    assert list(map(explained, REQUESTS)) == [limits for _, _, _, limits, _ in CASES]


def test_replay_gives_the_verdicts(write):
    lines = [json.dumps({"time": 1_800_000_000 + at, **each}) for at, each in enumerate(REQUESTS)]
    report = command_line.run_json("replay", write(RULES), "--log", write("\n".join(lines), "log"))
    refused = Counter(limits for *_, limits, verdict in CASES if limits and verdict == REFUSED)

    assert (report["allowed"], report["denied"], report["too_large"]) == (
        VERDICTS.count(ALLOWED),
        1,
        1,
    )
    assert {
        each["name"]: each["refused"] for each in report["limits"] if not each["shadow"]
    } == refused
