"""What rented Redis does differently, each against a stand-in on loopback."""

import asyncio
import subprocess
from contextlib import closing

import httpx
import pytest
import redis
import trustme

from harness import topologies
from harness.managed import ManagedProxy, write_bare_certificate
from harness.processes import free_port, wait_until
from harness.proxy import FaultyProxy
from harness.servers import RATEKEEPER, local_redis
from harness.topologies import Setup
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.app.envoy_env import translate
from ratekeeper_server.store.connection import Store, StoreUnfit
from ratekeeper_server.store.keys import Keys
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.store.script import Script
from tests.accounts import post
from tests.admin import result
from tests.calls import api, check, check_many, check_request, error_of, metric, samples, settle

RULES = """
domain: test
limits:
  - {name: a, when: {a: "*"}, per: a, rate: 20/y}
  - {name: b, when: {b: "*"}, per: b, rate: 20/y, algorithm: sliding_log}
  - {name: failures, when: {c: "*"}, per: c, rate: 20/y, count_on: [401]}
  - {name: slots, when: {d: "*"}, per: d, concurrency: 20}
"""
MARK = "k7Qz"  # It is in every password.
DRAGONFLY = b"ERR @user_script:2: unexpected symbol near '#'"


@pytest.fixture
def managed(db, redis_url, stack):
    return stack.enter_context(closing(ManagedProxy(redis_url)))


def left(service, attributes):
    return check(service, attributes, cost=0).limit.remaining


def spend(service, callers=40):
    """Charge many callers at once, and return what they have left."""
    checks = [check_request(f"a={n} b={n} d={n}", hold=True) for n in range(callers)]
    return {each.limit.remaining for each in check_many(service, checks)}


def report(service, ticket):
    api(service, "Report", pb.ReportRequest(ticket=ticket, status=401), pb.ReportResponse)


def assert_override_works(service, caller):
    post(service, "override_set", domain="test", attributes=[["a", caller]], rate="3/y")
    wait_until(lambda: check(service, f"a={caller}", cost=0).limit.count == 3)


def with_store(url, use, timeout=5):
    async def run():
        store = Store(url, Script(Keys()), timeout)
        try:
            return await use(store)
        finally:
            await store.close()

    return asyncio.run(run())


async def connect(store):
    link = await store.connect(print)
    link.end(StoreError("the test is over"))
    return True


async def reach_all(store):
    return [await store.topology.client(node).ping() for node in await store.primaries()]


def test_shards_behind_one_address_are_found_at_the_start(serve, managed):
    managed.has_shards = True
    service = serve(RULES, redis=managed.url)
    receipt = check(service, "a=kim b=kim", cost=5, estimate=True).receipt

    assert [spend(service), spend(service)] == [{19}, {18}]
    assert [settle(service, receipt, 2) for _ in range(2)] == [True, False]
    assert [left(service, "a=kim"), left(service, "b=kim")] == [18, 18]
    assert_override_works(service, "lee")
    assert managed.refusals == 1

    managed.ignores_tags = True
    assert check_many(service, [check_request(f"a={n}") for n in range(99)])[0].HasField("error")
    assert "ignores hash tags" in service.log


@pytest.mark.parametrize("has_shards", [False, True])
def test_the_doctor_tells_of_shards_behind_one_address(managed, has_shards):
    managed.has_shards, managed.needs_keys, managed.info = has_shards, True, b""
    findings = result(None, "doctor --redis", managed.url)["findings"]

    assert [each for each in findings if each["level"] == "problem"] == []
    assert ("shards" in [each["check"] for each in findings]) == has_shards


def test_resharding_loses_and_doubles_no_count_receipt_or_report(serve, managed):
    busy, idle = serve(RULES, redis=managed.url), serve(RULES, redis=managed.url)
    callers = [f"x{n}" for n in range(6)]
    receipts = [check(busy, f"a={n} b={n}", cost=5, estimate=True).receipt for n in callers]
    tickets = [check(busy, f"c={n}").ticket for n in callers]
    for ticket in tickets[:3]:
        report(busy, ticket)
    assert spend(busy) == {19}
    managed.has_shards = True

    assert spend(busy) == {18}
    wait_until(lambda: "has shards" in idle.log)
    for n, receipt, ticket in zip(callers, receipts, tickets, strict=True):
        assert [settle(each, receipt, 2) for each in (idle, busy)] == [True, False]
        for each in busy, idle:
            report(each, ticket)
        assert [left(busy, f"{name}={n}") for name in "abc"] == [18, 18, 19]
    assert spend(idle) == {17}
    assert "unavailable" not in busy.log + idle.log


def test_everything_follows_a_failover_behind_one_name(serve, stack, tmp_path):
    urls = [stack.enter_context(local_redis(tmp_path / name)) for name in ("old", "new")]
    old, new = (stack.enter_context(redis.Redis.from_url(url)) for url in urls)
    name = stack.enter_context(closing(FaultyProxy(urls[0])))
    deciding, writing, idle = services = [serve(RULES, redis=name.url) for _ in range(3)]
    name.url_behind = urls[1]
    old.replicaof("127.0.0.1", free_port())

    assert spend(deciding) == {19}
    assert_override_works(writing, "kim")
    assert new.xlen("rk1{18}:changes") == 1
    wait_until(lambda: len(old.client_list()) == 1)
    wait_until(lambda: len(new.client_list("pubsub")) == len(services))
    assert left(idle, "a=kim") == 3


def test_a_write_whose_reply_is_lost_is_not_sent_again(proxy, db):
    async def write(store):
        await store.call(0, "PING")
        proxy.drop_next_reply = True
        await store.call(0, "INCR", "count")

    with pytest.raises(StoreError):
        with_store(proxy.url, write)
    assert db.get("count") == b"1"


def test_a_renewed_file_ends_the_outage_of_an_expired_token(serve, stack, tmp_path, write):
    setup = Setup(password=f"old:{MARK}", user="app", acl="~* &* +@all")
    [node] = stack.enter_context(topologies.single(tmp_path, setup)).primaries
    token = write(f"app:old:{MARK}\n", "token")
    url = f"redis://127.0.0.1:{node.port}?auth_file={token}"
    service = serve(RULES, "--log-level", "debug", redis=url)
    assert spend(service) == {19}

    node.run("ACL", "SETUSER", "app", "resetpass", f">new:{MARK}")
    node.run("CLIENT", "KILL", "USER", "app")
    wait_until(lambda: f"refused our credentials from {token}" in service.log)
    token.unlink()
    wait_until(lambda: f"still unavailable: cannot read credentials in {token}" in service.log)
    write(f"app:new:{MARK}", "token")

    # A check that failed meanwhile would be a problem for `doctor` to report.
    wait_until(lambda: metric(service, "redis_up"))
    assert spend(service) == {18}
    assert_override_works(service, "kim")
    wait_until(lambda: node.admin.client_list("pubsub"))
    findings = result(None, "doctor --redis", url)["findings"]
    assert [each for each in findings if each["level"] == "problem"] == []
    assert MARK not in service.log


def test_sentinels_have_a_file_of_their_own(stack, tmp_path, write):
    group = stack.enter_context(topologies.sentinel(tmp_path, Setup(password=MARK, user="app")))
    files = f"auth_file={write(MARK, 'data')}&sentinel_auth_file={write('wrong', 'sentinel')}"
    url = f"redis+sentinel://app@127.0.0.1:{group.sentinel.port}/main?{files}"

    async def renew(store):
        with pytest.raises(StoreUnfit, match="a sentinel refused our credentials"):
            await connect(store)
        write(MARK, "sentinel")
        return await connect(store)

    assert with_store(url, renew)


@pytest.mark.parametrize(
    ("login", "content", "message"), [("", "\n", "no credentials in"), (":pw@", "pw", "not both")]
)
def test_a_bad_use_of_a_credential_file_is_named(redis_url, write, login, content, message):
    url = f"{redis_url.replace('//', '//' + login)}?auth_file={write(content, 'token')}"

    with pytest.raises(StoreUnfit, match=message):
        with_store(url, connect)


def test_envoys_variables_can_name_a_credential_file():
    env = {"REDIS_URL": "/run/redis.sock", "REDIS_AUTH_FILE": "token"}

    assert translate(env)[0]["redis"] == "unix:///run/redis.sock?auth_file=token"
    for name in "REDIS_AUTH", "REDIS_AWS_IAM_AUTH":
        with pytest.raises(ValueError, match="REDIS_AUTH_FILE"):
            translate(env | {name: "true"})


@pytest.mark.parametrize("shape", ["cluster", "sentinel"])
def test_bare_certificates_for_the_urls_host_are_verified(serve, stack, tmp_path, shape):
    setup = Setup(tls=True)
    options = {"shards": 2, "has_replicas": False} if shape == "cluster" else {}
    group = stack.enter_context(getattr(topologies, shape)(tmp_path, setup, **options))
    url = group.url.replace("127.0.0.1", "localhost")

    def certify(nodes, name, authority=setup.authority):
        write_bare_certificate(authority, name, path := tmp_path / f"{free_port()}.pem")
        for node in nodes:
            node.run("CONFIG", "SET", "tls-cert-file", str(path), "tls-key-file", str(path))

    if watcher := group.sentinel:  # It takes no CONFIG SET, so it is restarted with a new file.
        own = setup.authority.issue_cert("localhost", "127.0.0.1")
        own.private_key_and_cert_chain_pem.write_to_path(watcher.folder / "server.pem")
        watcher.kill()
        watcher.start()
    certify(group.primaries, "localhost")
    service = serve(RULES, redis=url)
    assert spend(service) == {19}
    assert_override_works(service, "kim")

    with pytest.raises((StoreError, redis.ConnectionError)):
        with_store(f"{url}&ssl_include_verify_flags=VERIFY_X509_STRICT", reach_all)
    last = group.primaries[-1:]
    certify(last, "127.0.0.1")
    assert all(with_store(url, reach_all))
    for name, authority in ("other.example", setup.authority), ("localhost", trustme.CA()):
        certify(last, name, authority)
        with pytest.raises((StoreError, redis.ConnectionError), match="certificate verify failed"):
            with_store(url, reach_all)


@pytest.mark.parametrize("info", [b"", b"used_memory:900\r\nmaxmemory:\r\nevicted_keys:n/a\r\n"])
def test_a_sparse_info_and_scripts_that_need_keys_do_no_harm(serve, managed, info):
    managed.info, managed.needs_keys = info, True
    service = serve(RULES, redis=managed.url)

    assert spend(service) == {19}
    assert_override_works(service, "kim")
    assert httpx.get(f"{service.http}/metrics").status_code == 200
    names = {each.name for each in samples(f"{service.http}/metrics")}
    assert "ratekeeper_redis_evicted_keys_total" not in names
    assert with_store(managed.url, lambda store: store.memory(None)) == (900 if info else 0, 0)
    assert managed.refusals == 0


@pytest.mark.parametrize("shape", ["single", "sentinel", "cluster"])
def test_a_distant_redis_works_under_the_defaults(serve, stack, tmp_path, shape):
    def distant(node):
        return stack.enter_context(closing(FaultyProxy(node.url, delay=0.07))).port

    options = {"shards": 2, "has_replicas": False} if shape == "cluster" else {}
    setup = Setup(password=MARK, tls=True)
    group = stack.enter_context(getattr(topologies, shape)(tmp_path, setup, **options))
    first, ports = group.primaries[0], [distant(node) for node in group.primaries]
    url = first.url_of(ports[:1])
    if watcher := group.sentinel:
        watcher.run("SENTINEL", "MONITOR", "far", "127.0.0.1", ports[0], 1)
        watcher.run("SENTINEL", "SET", "far", "auth-pass", MARK)
        url = watcher.url_of([distant(watcher)], "far")
    if shape == "cluster":
        for node, port in zip(group.primaries, ports, strict=True):
            node.run("CONFIG", "SET", "cluster-announce-tls-port", port)
        wait_until(
            lambda: all(
                {each[2][1] for each in node.run("CLUSTER", "SLOTS")} == set(ports)
                for node in group.primaries
            )
        )
    service = serve(RULES, redis=url if shape == "cluster" else f"{url}&db=2")

    assert spend(service) == {19}
    assert_override_works(service, "kim")
    assert "unavailable" not in service.log


def test_a_silent_sentinel_does_not_hold_up_the_others(stack, tmp_path):
    group = stack.enter_context(topologies.sentinel(tmp_path))
    silent = stack.enter_context(closing(FaultyProxy(group.sentinel.url)))
    silent.replies_flow.clear()
    url = group.sentinel.url_of([silent.port, group.sentinel.port], "main")

    assert with_store(url, lambda store: asyncio.wait_for(connect(store), 20), timeout=3600)


def test_a_server_that_cannot_load_the_script_stops_the_start(managed, write):
    managed.script_error = DRAGONFLY
    ports = [f"--{name}=127.0.0.1:{free_port()}" for name in ("grpc", "http", "admin")]
    command = [RATEKEEPER, "serve", write(RULES), "--redis", managed.url, *ports]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=30)

    assert ended.returncode == 1
    assert "cannot run Ratekeeper's Lua script (@user_script:2: unexpected" in ended.stderr
    assert "use Redis or Valkey" in str(result(None, "doctor --redis", managed.url))


def test_a_server_that_later_cannot_load_the_script_is_logged_once(serve, managed):
    service = serve(RULES, redis=managed.url)
    managed.script_error = b"LOADING Redis is loading the dataset in memory"
    assert error_of(check, service, "a=1")
    wait_until(lambda: "Redis is unavailable" in service.log)
    managed.script_error, before = DRAGONFLY, managed.refusals
    wait_until(lambda: managed.refusals > before + 8)
    managed.script_error = b""

    wait_until(lambda: not error_of(check, service, "a=1"))
    assert service.log.count("cannot run Ratekeeper's Lua script") == 1


@pytest.mark.parametrize(
    "error",
    [
        b"LOADING Redis is loading the dataset in memory",
        b"BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE.",
        b"OOM allow-oom flag is not set on the script",
        b"READONLY Can not run script with write flag on readonly replica",
        b"NOREPLICAS Not enough good replicas to write.",
        b"MISCONF Redis is unable to persist to disk. Writable scripts are blocked.",
        b"MASTERDOWN Link with MASTER is down",
        b"ERR upstream failure",
    ],
    ids=lambda error: error.split()[0].decode(),
)
def test_an_outage_is_not_taken_for_a_wrong_server(managed, error):
    managed.script_error = error

    with pytest.raises(StoreError) as raised:
        with_store(managed.url, connect)
    assert not isinstance(raised.value, StoreUnfit)
