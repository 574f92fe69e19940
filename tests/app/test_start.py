"""The command line, the embedded Redis, and what Redis holds."""

import socket
import subprocess
import threading
from collections import Counter

import psutil
import pytest
import redis
from redis.crc import key_slot

from harness.processes import free_port, has_stopped, wait_until
from harness.servers import RATEKEEPER, local_redis
from ratekeeper_server.model import Algorithm
from ratekeeper_server.store.keys import TAGS
from tests.calls import ask, passes, remaining
from tests.keyspace import WithoutMasks

RULES = "domain: test\ndescriptors: [{key: user, rate_limit: {rate: 5/d}}]"


@pytest.fixture
def failed_start(write, tmp_path):
    def failed_start(*options, rules=RULES):
        ports = [f"--{name}=127.0.0.1:{free_port()}" for name in ("grpc", "http")]
        command = [RATEKEEPER, "serve", write(rules), *ports, *options]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=30)
        assert result.returncode != 0
        assert "Traceback" not in result.stderr
        return result.stderr

    return failed_start


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--redis embedded"),
        (["--redis", "localhost:6379"], "redis://HOST:PORT"),
        (["--redis", "redis://:s3cret/x@127.0.0.1"], "percent-encode"),
        (["--redis", "redis://:s3cret@127.0.0.1?bad_option=1"], "bad_option"),
        (["--redis", "embedded", "--grpc", "8081"], "HOST:PORT"),
        (["--redis", "embedded", "--prefix", "{}a"], "hash tag"),
    ],
)
def test_bad_options_name_their_cause(failed_start, options, cause):
    message = failed_start(*options)

    assert cause in message
    assert "s3cret" not in message


def test_bad_rules_stop_a_start(failed_start):
    assert "rules.yaml:1: `domain` is missing" in failed_start(
        "--redis=embedded", rules="descriptors:"
    )


def test_a_port_in_use_is_named(failed_start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address} (--http)" in failed_start(
            "--redis=embedded", "--http", address
        )


def test_an_old_redis_is_named(failed_start):
    def answer_as_redis_6(listener):
        connection, _ = listener.accept()
        with connection:
            connection.recv(1000)
            connection.sendall(
                b"*4\r\n$7\r\nversion\r\n$6\r\n6.2.14\r\n$4\r\nmode\r\n$10\r\nstandalone\r\n"
            )
            connection.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_as_redis_6, args=[listener], daemon=True).start()
        message = failed_start("--redis", f"redis://127.0.0.1:{listener.getsockname()[1]}")

    assert "this server is Redis 6.2.14; Ratekeeper needs Redis 7 or later, or Valkey" in message


def test_passwords_and_databases(serve, failed_start, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    redis.Redis.from_url(url).config_set("requirepass", "s3cret")

    message = failed_start("--redis", url.replace("//", "//:wr0ng@"))
    assert ("credentials" in message, "wr0ng" in message) == (True, False)
    assert "credentials" in failed_start("--redis", url)

    url = url.replace("//", "//:s3cret@") + "/3"
    assert passes(serve(RULES, redis=url), "user=kim")
    assert WithoutMasks.from_url(url).dbsize() == 1


def test_prefixes_and_secrets_keep_deployments_apart(serve, db):
    services = [
        serve(RULES),
        serve(RULES, "--prefix", "eu:"),
        serve(RULES, env={"RATEKEEPER_SECRET": "s"}),
    ]

    assert [ask(each, "user=kim").statuses[0].limit_remaining for each in services] == [4, 4, 4]
    assert len(db.keys("eu:rk1{*")) == 1


def test_the_key_layout_of_format_1(serve, db):
    ask(serve(RULES), "user=kim")

    assert db.keys() == [b"rk1{Wl}tboZr2pCb9UEe4NIokBznXQ"]
    assert {each.value for each in Algorithm} >= {b"t", b"f", b"l", b"s"}


@pytest.mark.parametrize("shards", [2, 3, 4, 8, 16])
def test_hash_tags_spread_evenly_over_shards(shards):
    counts = Counter(key_slot(tag) * shards // 16384 for tag in TAGS)

    assert len(counts) == shards
    assert max(counts.values()) - min(counts.values()) <= 1


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_the_embedded_redis_keeps_its_data_and_never_outlives_the_server(serve, stop):
    first = serve(RULES, redis="embedded")
    ask(first, "user=kim", hits_addend=2)
    children = psutil.Process(first.process.pid).children(recursive=True)
    assert children

    getattr(first.process, stop)()
    wait_until(lambda: all(map(has_stopped, children)))

    assert remaining(serve(RULES, redis="embedded"), "user=kim") == 3


def test_the_embedded_redis_and_the_standby_are_private_and_capped(serve, failed_start):
    children = psutil.Process(serve(RULES, redis="embedded").process.pid).children(recursive=True)
    paths = {each.laddr for child in children for each in child.net_connections("all")} - {""}
    settings = [redis.Redis(unix_socket_path=path).config_get("maxmemory*") for path in paths]

    assert sorted(
        (int(each["maxmemory"]) >> 20, each["maxmemory-policy"]) for each in settings
    ) == [*((64, "volatile-lru"), (256, "volatile-lru"))]
    assert "another Ratekeeper is using" in failed_start("--redis", "embedded")


def test_the_server_stops_if_its_embedded_redis_dies(serve):
    service = serve(RULES, redis="embedded")
    children = psutil.Process(service.process.pid).children(recursive=True)
    for each in [each for each in children if each.name() != "sh"]:
        each.kill()

    assert service.process.wait(20) == 1
    assert "has stopped" in service.log


def test_an_old_redis_on_the_path_is_passed_over(serve, write):
    old = write("#!/bin/sh\necho Redis server v=6.2.6", "bin/redis-server")
    old.chmod(0o755)

    assert passes(serve(RULES, redis="embedded", env={"PATH": str(old.parent)}), "user=kim")


def test_a_user_without_a_right_to_our_keys_stops_the_start(failed_start, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    redis.Redis.from_url(url).execute_command("ACL SETUSER app on >pw ~app:* +@all")

    assert "permission" in failed_start("--redis", url.replace("//", "//app:pw@"))
