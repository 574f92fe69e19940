"""The same behaviour on each topology and server, over TLS and as a user with the least ACL."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import quote

import httpx
import pytest
from redis.crc import key_slot

from harness import topologies
from harness.processes import ROOT, free_port, wait_until
from harness.servers import RATEKEEPER, Service
from harness.topologies import SERVERS, Setup, Topology
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.store.keys import TAGS
from tests.calls import at_once, check, check_many, check_request, error_of, on_lease, settle
from tests.docs import code_blocks
from tests.requirements import lacks

RULES = """
domain: test
limits:
  - {name: bucket, when: {bucket: "*"}, per: bucket, rate: 20/y}
  - {name: log, when: {log: "*"}, per: log, rate: 20/y, algorithm: sliding_log}
  - {name: window, when: {window: "*"}, per: window, rate: 20/y, algorithm: sliding_window}
  - {name: fixed, when: {fixed: "*"}, per: fixed, rate: 20/y, algorithm: fixed_window}
  - {name: leaky, when: {leaky: "*"}, per: leaky, rate: 20/y, algorithm: leaky_bucket, burst: 19}
  - {name: slots, when: {slots: "*"}, per: slots, concurrency: 20}
  - {name: ban, when: {ban: "*"}, per: ban, rate: 2/y, block_for: 1d}
"""
RATES = "bucket", "log", "window", "fixed", "leaky"
MARK = "k7Qz"  # in every password, and the same however that is escaped
PASSWORD = f"right/{MARK}@#?"

_, _, USER, _, _, *ACL = code_blocks("docs/redis.md", "redis")[0].split()


@dataclass
class Store:
    topology: Topology
    instances: list[Service]

    @property
    def nodes(self):
        return self.topology.primaries + self.topology.replicas


@pytest.fixture(
    scope="module",
    params=[(shape, server) for server in SERVERS for shape in ("single", "sentinel", "cluster")],
    ids="-".join,
)
def store(request, ratekeeper, tmp_path_factory):
    shape, server = request.param
    if not SERVERS[server].exists():
        lacks(server)
    folder = tmp_path_factory.mktemp(shape)
    (folder / "rules.yaml").write_text(RULES)
    setup = Setup(SERVERS[server], PASSWORD, USER, " ".join(ACL), tls=True)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        topology = stack.enter_context(getattr(topologies, shape)(folder, setup))
        options = "--redis", topology.url, "--redis-timeout", "10", "--log-level", "debug"
        starting = [ratekeeper(folder, "rules.yaml", *options) for _ in range(2)]
        yield Store(topology, list(pool.map(stack.enter_context, starting)))


@pytest.fixture
def pair(store):
    """Two instances on an empty store, which must forbid them nothing that they try."""
    for node in store.topology.primaries:
        node.run("FLUSHALL")
    yield store.instances
    denied = [entry for node in store.nodes for entry in node.admin.acl_log()]
    assert [entry["object"] for entry in denied if entry["reason"] != "auth"] == []


def left(service, attributes):
    return check(service, attributes, cost=0).limit.remaining


def test_every_algorithm_is_exact_through_two_instances(pair):
    keys = [f"{name}={n}" for name in (*RATES, "slots") for n in range(8)]
    checks = [check_request(key, hold=True) for key in keys] * 9
    with ThreadPoolExecutor(4) as pool:
        decisions = [d for each in pool.map(check_many, pair * 2, [checks] * 4) for d in each]

    assert not any(each.HasField("error") for each in decisions)
    for first, key in enumerate(keys):
        admitted = [each for each in decisions[first :: len(keys)] if each.allowed]
        assert sorted(each.limit.remaining for each in admitted) == list(range(20)), key


def test_a_refused_request_takes_from_none_of_its_limits(pair):
    for n, full in enumerate(RATES):
        keys = [f"{name}={n}" for name in (*RATES, "slots")]
        assert check(pair[0], f"{full}={n}", cost=18).allowed
        decisions = [check(pair[turn % 2], " ".join(keys), hold=True) for turn in range(4)]

        assert [each.allowed for each in decisions] == [True, True, False, False]
        assert decisions[-1].limit.name == full
        # On a cluster, what was taken for a moment comes back after the answer.
        expected = [0 if key.startswith(full) else 18 for key in keys]
        wait_until(lambda keys=keys, want=expected: [left(pair[1], key) for key in keys] == want)


def test_a_lease_is_renewed_and_released_through_another_instance(pair):
    lease = check(pair[0], "slots=1", cost=20, hold=True).lease
    assert check(pair[1], "slots=1", hold=True).reason == pb.Decision.CONCURRENCY

    assert on_lease(pair[1], "Renew", lease)
    assert [on_lease(each, "Release", lease) for each in pair] == [True, False]
    assert not on_lease(pair[1], "Renew", lease)
    assert left(pair[0], "slots=1") == 20


def test_an_estimate_is_settled_once(pair):
    for cost in 2, 9:
        keys = [f"{name}={cost}" for name in RATES]
        receipt = check(pair[0], " ".join(keys), cost=5, estimate=True).receipt

        assert [settle(each, receipt, cost) for each in reversed(pair)] == [True, False]
        assert [left(pair[0], key) for key in keys] == [20 - cost] * len(keys)


def test_a_ban_holds_on_every_instance(pair):
    assert [each.allowed for each in at_once(pair[0], 3, "ban=1")] == [True, True, False]

    assert check(pair[1], "ban=1 bucket=1").reason == pb.Decision.BANNED
    assert check(pair[1], "ban=2").allowed
    wait_until(lambda: left(pair[0], "bucket=1") == 20)


def test_a_script_flush_fails_no_call_and_loses_no_count(store, pair):
    checks = [check_request(f"bucket={n}") for n in range(100)]
    for used, service in enumerate(pair * 2, 1):
        for node in store.topology.primaries:
            node.run("SCRIPT", "FLUSH")

        assert {each.limit.remaining for each in check_many(service, checks)} == {20 - used}


def test_a_call_follows_its_slot_to_the_node_that_imports_it(store, pair):
    if len(store.topology.primaries) == 1:
        pytest.skip("only a cluster has slots, so there is nothing to install")
    (source, target, _), slot = store.topology.primaries, key_slot(TAGS[0])
    target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source.run("CLUSTER", "MYID"))
    source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target.run("CLUSTER", "MYID"))
    try:
        checks = [check_request(f"bucket={n}") for n in range(200)]
        for used, service in enumerate(pair, 1):
            assert {each.limit.remaining for each in check_many(service, checks)} == {20 - used}
        assert target.run("CLUSTER", "COUNTKEYSINSLOT", slot)
    finally:
        for node in source, target:
            node.run("FLUSHALL")
            node.run("CLUSTER", "SETSLOT", slot, "STABLE")


def test_the_operators_commands_need_no_more_rights(pair):
    first, second = pair

    def call(service, name, **fields):
        return (
            httpx.post(f"http://{service.admin}/api/{name}", json=fields, timeout=30)
            .raise_for_status()
            .json()
        )

    caller = {"domain": "test", "attributes": [["bucket", "kim"]]}
    call(first, "override_set", rate="3/y", **caller)
    wait_until(lambda: check(second, "bucket=kim", cost=0).limit.count == 3)
    assert sum(each.allowed for each in at_once(second, 5, "bucket=kim")) == 3
    call(first, "reset", **caller)
    assert call(second, "inspect", **caller)["limits"][0]["remaining"] == 3
    assert call(second, "override_remove", caller=caller) == {"removed": 1}
    findings = call(first, "doctor")["findings"]
    assert [each for each in findings if each["level"] == "problem"] == []
    assert findings[-1]["finding"].count(",") == 1  # it has heard of both instances


# This test follows the one that asks `doctor`, which reports the outage for 10 seconds after it.
def test_the_right_password_is_shown_nowhere(store, pair):
    shown = []
    for node in store.topology.primaries:
        node.run("ACL", "SETUSER", USER, "off")
        node.run("CLIENT", "KILL", "USER", USER)
    try:
        shown += [wait_until(lambda s=s: error_of(check, s, "bucket=1")).details() for s in pair]
        shown.append(httpx.get(f"{pair[0].http}/check/test").text)
    finally:
        for node in store.topology.primaries:
            node.run("ACL", "SETUSER", USER, "on")
    looks = [check_request(f"bucket={n}", cost=0) for n in range(200)]
    wait_until(lambda: all(each.allowed for s in pair for each in check_many(s, looks)))
    shown += [httpx.get(f"{pair[0].http}/{page}").text for page in ("metrics", "healthcheck")]

    assert MARK not in "".join([*shown, *(each.log for each in pair)])


def test_a_wrong_password_stops_the_start_and_is_shown_nowhere(store, write):
    url = store.topology.url.replace(quote(PASSWORD, safe=""), f"wrong-{MARK}", 1)
    ports = [f"--{name}=127.0.0.1:{free_port()}" for name in ("grpc", "http", "admin")]
    command = [RATEKEEPER, "serve", write(RULES), "--redis", url, "--log-level", "debug", *ports]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30)

    assert ended.returncode == 1
    assert "credentials" in ended.stderr
    assert MARK not in ended.stdout + ended.stderr


def test_the_acl_has_the_scripts_commands_and_nothing_unused():
    def text(pattern):
        return "".join(path.read_text() for path in ROOT.glob(pattern))

    granted = {rule[1:].upper() for rule in ACL if rule.startswith("+")}
    in_scripts = set(re.findall(r"call\('(\w+)'", text("lua/*.lua")))
    in_server = text("server/ratekeeper_server/**/*.py")

    assert in_scripts <= granted
    for command in granted - in_scripts:
        word = command.rpartition("|")[2]
        assert re.search(rf"{word}\b|\.{word.lower()}\(", in_server), command
