"""The image by itself, and in the place of envoyproxy/ratelimit's."""

import json
from pathlib import Path

import grpc
import pytest
import trustme

from harness.processes import ROOT, wait_until
from ratekeeper.v1.envoy_pb2 import RateLimitResponse
from tests.calls import METHOD, OK, OVER, error_of, passes, request, samples
from tests.containers.running import tls_secret

RULES = {
    "domain": "test",
    "descriptors": [{"key": "user", "rate_limit": {"unit": "YEAR", "requests_per_unit": 2}}],
}
PEER = {
    "RUNTIME_ROOT": "/data",
    "RUNTIME_SUBDIRECTORY": "ratelimit",
    "RUNTIME_WATCH_ROOT": "false",
    "RUNTIME_IGNOREDOTFILES": "true",
    "REDIS_SOCKET_TYPE": "tcp",
    "REDIS_URL": "redis:6379",
    "USE_STATSD": "false",
    "LOG_LEVEL": "info",
}
ENVOY_GATEWAY = PEER | {
    "CONFIG_TYPE": "GRPC_XDS_SOTW",
    "CONFIG_GRPC_XDS_NODE_ID": "envoy-ratelimit",
    "CONFIG_GRPC_XDS_SERVER_URL": "envoy-gateway:18001",
    "CONFIG_GRPC_XDS_SERVER_USE_TLS": "true",
    "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": "/certs/ca.crt",
    "CONFIG_GRPC_XDS_CLIENT_TLS_CERT": "/certs/tls.crt",
    "CONFIG_GRPC_XDS_CLIENT_TLS_KEY": "/certs/tls.key",
    "FORCE_START_WITHOUT_INITIAL_CONFIG": "true",
    "GRPC_SERVER_USE_TLS": "true",
    "GRPC_SERVER_TLS_CA_CERT": "/certs/ca.crt",
    "GRPC_SERVER_TLS_CERT": "/certs/tls.crt",
    "GRPC_SERVER_TLS_KEY": "/certs/tls.key",
    "USE_PROMETHEUS": "true",
    "PROMETHEUS_ADDR": ":19001",
    "PROMETHEUS_MAPPER_YAML": "/etc/statsd-exporter/conf.yaml",
}
FOLDER, REDIS = "/data/ratelimit/config", "redis://redis:6379"
STARTS = {
    "the peer's variables": {"environment": PEER},
    "the peer's command": {"environment": PEER, "command": ["/bin/ratelimit"]},
    "our variables": {"environment": {"RATEKEEPER_RULES": FOLDER, "RATEKEEPER_REDIS": REDIS}},
    "our command": {"command": ["ratekeeper", "serve", FOLDER, "--redis", REDIS]},
}


@pytest.mark.parametrize("start", STARTS)
def test_it_limits_on_a_read_only_root_and_stops_cleanly(containers, image, start):
    containers.redis()
    files = {FOLDER: {"config.yaml": json.dumps(RULES)}}
    service = containers.run("limiter", image, ports=[8080, 8081], files=files, **STARTS[start])
    service.wait_for()

    assert [passes(service, "user=kim") for _ in range(3)] == [True, True, False]
    for folder in "/opt", "/tmp", "/var/tmp":
        assert b"Read-only" in service.container.exec_run(["touch", f"{folder}/file"]).output
    assert "no standby" not in service.log
    assert service.stop() == 0


def test_it_can_export_traces(containers, image):
    command = ["python", "-c", "import opentelemetry.exporter.otlp.proto.grpc, opentelemetry.sdk"]
    python = containers.run("python", image, command=command)

    assert python.container.wait()["StatusCode"] == 0, python.log


def test_it_runs_as_envoy_gateway_starts_it(containers, image):
    authority = trustme.CA()
    containers.redis()
    service = containers.run(
        "envoy-ratelimit",
        image,
        entrypoint=["/bin/ratelimit"],
        environment=ENVOY_GATEWAY,
        user="65534:65534",
        mem_limit="512m",
        ports=[8080, 8081, 19001],
        files={"/certs": tls_secret(authority, "127.0.0.1")},
    )
    service.wait_for()  # Its three probes are this one, and must pass before any rules have come.

    harness = {"control_plane.py": (ROOT / "harness/control_plane.py").read_text()}
    script = Path(__file__).with_name("plane.py").read_text()
    plane = containers.run(
        "envoy-gateway",
        image,
        command=["python", "/plane/plane.py"],
        environment={"PYTHONPATH": "/code"},
        files={
            "/certs": tls_secret(authority, "envoy-gateway"),
            "/code/harness": harness,
            "/plane": {"plane.py": script, "rules.json": json.dumps([RULES])},
        },
    )
    wait_until(lambda: plane.log, 90)
    assert "envoy-ratelimit took the rules" in plane.log

    trust = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with grpc.secure_channel(service.grpc, trust) as channel:
        call = channel.unary_unary(METHOD, response_deserializer=RateLimitResponse.FromString)
        # The acknowledgement may come a moment before the worker has switched.
        wait_until(lambda: not error_of(call, request("other=1").SerializeToString(), timeout=10))
        message = request("user=kim").SerializeToString()
        assert [call(message, timeout=10).overall_code for _ in range(3)] == [OK, OK, OVER]
    scraped = samples(f"http://{service.address(19001)}/metrics")
    assert sum(each.value for each in scraped if each.name.endswith("limit_total_hits")) == 3
    assert service.stop() == 0
