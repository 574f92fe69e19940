"""`serve --envoy-env`, in place of envoyproxy/ratelimit."""

import json
import os
import socket

import httpx
import pytest

from harness.processes import ROOT, child, free_port, is_listening, wait_until
from harness.servers import RATEKEEPER, Service
from ratekeeper_server.app.envoy_env import translate
from ratekeeper_server.rules.loader import Loader
from tests.calls import OK, OVER, ask


def rules(key, count):
    limit = {"unit": "day", "requests_per_unit": count}
    return json.dumps({"domain": "test", "descriptors": [{"key": key, "rate_limit": limit}]})


def test_a_deployment_of_the_peer_runs_unchanged(db, redis_url, write, tmp_path, stack):
    write(rules("a", 1), "v1/ratelimit/config/no-suffix")
    write(rules("b", 5), "v1/ratelimit/config/deep/.hidden")
    write(rules("a", 9), "v2/ratelimit/config/a.yaml")
    (tmp_path / "current").symlink_to("v1")
    grpc_port, http_port = free_port(), free_port()
    env = {
        "PATH": f"{RATEKEEPER.parent}:{os.environ['PATH']}",
        "RATEKEEPER_GRPC": "127.0.0.1:1",  # the image sets one
        "GRPC_HOST": "127.0.0.1",
        "GRPC_PORT": str(grpc_port),
        "HOST": "127.0.0.1",
        "PORT": str(http_port),
        "RUNTIME_ROOT": str(tmp_path / "current"),
        "RUNTIME_SUBDIRECTORY": "ratelimit",
        "REDIS_SOCKET_TYPE": "tcp",
        "REDIS_URL": redis_url.removeprefix("redis://"),
        "REDIS_POOL_SIZE": "4",
        "MERGE_DOMAIN_CONFIG": "true",
        "SHADOW_MODE": "1",
        "CACHE_KEY_PREFIX": "eu_",
        "LOG_FORMAT": "json",
        "LIMIT_RESPONSE_HEADERS_ENABLED": "True",
        "LIMIT_LIMIT_HEADER": "X-Limit",
        "USE_STATSD": "true",
    }
    running = stack.enter_context(child([ROOT / "deploy/ratelimit"], tmp_path / "log", env))
    service = Service(running.process, running.log_file, grpc_port, http_port, 0)
    running.wait_until(
        lambda: is_listening(http_port) and httpx.get(f"{service.http}/healthcheck").is_success
    )

    reply = ask(service, "a=1", "b=1", hits_addend=2)
    assert (reply.overall_code, [status.code for status in reply.statuses]) == (OK, [OVER, OK])
    assert [each.key for each in reply.response_headers_to_add] == [
        "X-Limit",
        "RateLimit-Remaining",
        "RateLimit-Reset",
    ]
    assert len(db.keys("eu_*")) == 2
    assert [json.loads(line)["@message"] for line in service.log.splitlines()] == [
        "these variables have no effect: USE_STATSD"
    ]

    (tmp_path / "next").symlink_to("v2")
    (tmp_path / "next").rename(tmp_path / "current")
    wait_until(lambda: ask(service, "a=2").statuses[0].current_limit.requests_per_unit == 9)


def variables(text):
    return dict(each.split("=", 1) for each in text.split())


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("", "unix:///var/run/nutcracker/ratelimit.sock"),
        ("REDIS_SOCKET_TYPE=tcp REDIS_URL=r:6379 REDIS_AUTH=p@ss", "redis://:p%40ss@r:6379"),
        ("REDIS_SOCKET_TYPE=tcp REDIS_URL=r:6379 REDIS_AUTH=me:a:b", "redis://me:a%3Ab@r:6379"),
        ("REDIS_URL=redis://me:pw@r:6379/2", "redis://me:pw@r:6379/2"),
        (
            "REDIS_SOCKET_TYPE=tcp REDIS_URL=r:1 REDIS_TLS=t REDIS_TLS_CACERT=/ca",
            "rediss://r:1?ssl_ca_certs=%2Fca",
        ),
        ("REDIS_URL=unix:///run/r.sock", "unix:///run/r.sock"),
        ("REDIS_URL=redis://:a,b@r:1", "redis://:a,b@r:1"),
        ("REDIS_URL=rediss://r:1?db=2 REDIS_TLS_CACERT=ca", "rediss://r:1?db=2&ssl_ca_certs=ca"),
        ("REDIS_TYPE=Cluster REDIS_URL=a:1,b:2", "redis://a:1,b:2"),
        (
            "REDIS_TYPE=SENTINEL REDIS_URL=main,a:1,b:2 REDIS_SENTINEL_AUTH=s",
            "redis+sentinel://a:1,b:2/main?sentinel_auth=s",
        ),
    ],
)
def test_redis(given, url):
    assert translate(variables(given))[0]["redis"] == url


def test_defaults_and_durations():
    settings, warnings = translate(
        variables("REDIS_TIMEOUT=1m0.5s USE_STATSD=false QUOTA_MODE=false CONFIG_TYPE=FILE")
    )

    assert (str(settings["grpc"]), settings["log_level"], settings["redis_timeout"]) == (
        "[::]:8081" if socket.has_dualstack_ipv6() else "0.0.0.0:8081",
        "warning",
        60.5,
    )
    assert warnings == []


def test_values_that_the_peer_starts_with_are_taken():
    given = "REDIS_TIMEOUT=0 GRPC_MAX_CONNECTION_AGE=0s LOG_FORMAT=logfmt CACHE_KEY_PREFIX={rl}_"
    settings, _ = translate(variables(given))

    assert (settings["max_connection_age"], settings["log_format"]) == (0, "text")
    assert "redis_timeout" not in settings and settings["prefix"] == "{rl}_"


@pytest.mark.parametrize(
    ("files", "watches_root", "domains"),
    [
        ("config.yaml", "", "config.yaml"),
        (
            "config/a config.b.yaml config.d/c configs.yaml other",
            "",
            "config/a config.b.yaml config.d/c",
        ),
        ("config/a config.b.yaml", "false", "config/a"),
        ("other", "", ""),
    ],
)
def test_the_files_are_those_that_the_peer_reads(write, tmp_path, files, watches_root, domains):
    for name in files.split():
        write(f"domain: {name}\ndescriptors: []", f"ratelimit/{name}")
    given = (
        f"RUNTIME_ROOT={tmp_path} RUNTIME_SUBDIRECTORY=ratelimit RUNTIME_WATCH_ROOT={watches_root}"
    )
    loaded = Loader(translate(variables(given))[0]["rules"]).load()

    assert set(loaded.domains) == set(domains.encode().split())
    assert ["nothing is limited" in each.message for each in loaded.warnings] == [True] * (
        not domains
    )


@pytest.mark.parametrize(
    "given",
    [
        *(
            "GRPC_SERVER_USE_TLS=true",
            "GRPC_UDS=/s",
            "CONFIG_TYPE=GRPC_XDS_DELTA",
            "CONFIG_GRPC_XDS_SERVER_TLS_CACERT=/none "
            "CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_USE_TLS=1",
            "BACKEND_TYPE=memcache",
        ),
        *("REDIS_PERSECOND=1", "QUOTA_MODE=true", "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT=true"),
        *(
            "SHADOW_MODE=yes",
            "GRPC_PORT=x",
            "REDIS_TIMEOUT=10",
            "REDIS_URL=r:6379",
            "REDIS_URL=r:26379 REDIS_TYPE=sentinel",
            "CACHE_KEY_PREFIX={}a",
        ),
    ],
)
def test_what_cannot_be_honoured_stops_the_start(given):
    with pytest.raises(ValueError, match=given.split("=")[0]):
        translate(variables(given))
