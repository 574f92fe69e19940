"""Rules from a control plane, with the variables that Envoy Gateway sets."""

import itertools
from contextlib import closing

import grpc
import httpx
import psutil
import pytest
import trustme
from google.protobuf.any_pb2 import Any as Resource

from harness.control_plane import ControlPlane
from harness.processes import free_port, has_stopped, wait_until
from ratekeeper_server.xds.documents import TYPE_URL
from tests.admin import run
from tests.calls import OK, ask, descriptor, error_of, metric, passes, remaining


def config(count, domain="test", **more):
    limit = {"unit": "DAY", "requests_per_unit": count}
    return {
        "name": f"{domain}-rules",
        "domain": domain,
        "descriptors": [{"key": "user", "rate_limit": limit, **more}],
    }


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def plane(port, stack):
    return stack.enter_context(closing(ControlPlane(port)))


@pytest.fixture
def start(ratekeeper, db, redis_url, port, tmp_path, stack):
    def start(*options, ready=True, **variables):
        env = {
            "CONFIG_TYPE": "GRPC_XDS_SOTW",
            "CONFIG_GRPC_XDS_SERVER_URL": f"127.0.0.1:{port}",
            "RUNTIME_ROOT": "/not/mounted",
            "REDIS_URL": redis_url,
            "LOG_LEVEL": "info",
            **variables,
        }
        running = ratekeeper(tmp_path, "--envoy-env", *options, env=env, ready=ready)
        return stack.enter_context(running)

    return start


def is_healthy(service):
    return httpx.get(f"{service.http}/healthcheck").is_success


def size(service, domain="test", http=httpx):
    body = {"domain": domain, "descriptors": [{"entries": [{"key": "user", "value": "-"}]}]}
    status = http.post(f"{service.http}/json", json=body).json()["statuses"][0]
    return status.get("currentLimit", {}).get("requestsPerUnit")


def answer_to(plane, version):
    return wait_until(
        lambda: [each for each in plane.requests if each.response_nonce == f"n{version}"]
    )[0]


def test_an_update_is_acknowledged_reaches_every_worker_and_keeps_the_counts(plane, start, stack):
    plane.publish("1", [config(50), config(7, "other")])
    service = start(
        *("--workers", "2"),
        CONFIG_GRPC_XDS_NODE_ID="limiter",
        CONFIG_GRPC_XDS_NODE_METADATA="zone=a=1,odd",
        CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS="X-Tenant:blue",
    )
    ask(service, "user=kim", hits_addend=2)
    first = plane.requests[0]
    assert (first.type_url, first.node.id, dict(first.node.metadata)) == (
        TYPE_URL,
        "limiter",
        {"zone": "a=1"},
    )
    assert plane.headers["x-tenant"] == "blue" and size(service, "other") == 7

    plane.publish("2", [config(90)])
    answer = answer_to(plane, 2)
    assert answer.version_info == "2" and not answer.HasField("error_detail")
    for _ in range(12):  # A connection stays with one worker, and each worker reloads by itself.
        http = stack.enter_context(httpx.Client())
        wait_until(lambda http=http: size(service, http=http) == 90)
        assert size(service, "other", http) is None
    assert remaining(service, "user=kim") == 88


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (
            {"name": "b", "domain": "b", "descriptors": [{"key": "k", "rate_limit": {}}]},
            "resource `b`: `unit` is missing",
        ),
        ({"name": "b", "descriptors": [{"key": "k"}]}, "resource `b`: `domain` is missing"),
        (config(1), "the domain `test` is also in this set"),
        (
            Resource(type_url="type.googleapis.com/other"),
            "resource 2 is a type.googleapis.com/other",
        ),
        (Resource(type_url=TYPE_URL, value=b"\xff"), "resource 2 cannot be read"),
    ],
)
def test_a_bad_set_is_refused_with_its_cause_and_changes_nothing(plane, start, bad, cause):
    plane.publish("1", [config(50)])
    service = start()
    plane.publish("2", [config(90), bad])

    answer = answer_to(plane, 2)
    assert answer.version_info == "1" and cause in answer.error_detail.message
    assert size(service) == 50 and cause in service.log


def test_values_stay_text_and_every_field_is_read(plane, start):
    values = ["no", "007", "~", "a: b\n---\n", "é\u2028", "1e3"]
    limit = {"unit": "WEEK", "requests_per_unit": 0}
    nodes = [{"key": "v", "value": each, "rate_limit": limit} for each in values]
    nodes += [
        {"key": "trial", "rate_limit": limit, "shadow_mode": True, "metadata": {"n": 1.5}},
        {"key": "free", "rate_limit": {"unlimited": True, "replaces": [{"name": "shut"}]}},
        {"key": "a", "descriptors": [{"key": "b", "rate_limit": {**limit, "name": "shut"}}]},
    ]
    plane.publish("1", [{"domain": "test", "descriptors": nodes}, {"domain": "bare"}])
    service = start()

    assert not any(passes(service, descriptor(("v", each))) for each in values)
    assert passes(service, "v=other") and passes(service, "trial=1")
    assert not passes(service, "a=1 b=1") and passes(service, "a=1 b=1", "free=1")


def test_the_last_rules_stay_while_the_control_plane_is_away(plane, start, port, stack):
    plane.publish("1", [config(50)])
    service = start()
    plane.close()
    wait_until(lambda: "is away, so its last rules stay" in service.log)
    assert size(service) == 50 and is_healthy(service)

    # After a restart, it may count its versions from the start again.
    stack.enter_context(closing(ControlPlane(port))).publish("1", [config(90)])
    wait_until(lambda: size(service) == 90)


def test_readiness_waits_for_the_first_set_which_may_be_empty(plane, start):
    service = start(ready=False)
    wait_until(lambda: plane.requests)
    assert not is_healthy(service) and metric(service, "rules_stale")
    wait_until(lambda: "no rules yet for the node `default`" in service.log)
    assert error_of(ask, service, "user=kim").code() == grpc.StatusCode.UNAVAILABLE

    plane.publish("1", [])
    wait_until(lambda: is_healthy(service))
    assert ask(service, "user=kim").overall_code == OK


def test_it_can_be_healthy_before_the_first_rules(start, port, stack):
    service = start(FORCE_START_WITHOUT_INITIAL_CONFIG="true")
    assert is_healthy(service) and error_of(ask, service, "user=kim")

    stack.enter_context(closing(ControlPlane(port))).publish("1", [config(50)])
    wait_until(lambda: not error_of(ask, service, "user=kim"))
    assert size(service) == 50


def test_it_can_be_healthy_only_while_it_has_a_domain(plane, start):
    plane.publish("0", [])
    service = start(HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED="true")
    assert not is_healthy(service)
    for version, configs in zip(itertools.count(1), ([config(5)], [])):
        plane.publish(str(version), configs)
        wait_until(lambda configs=configs: is_healthy(service) == bool(configs))


def test_mutual_tls_checks_both_ends_and_reads_renewed_files(start, port, stack, tmp_path):
    ours, strangers = trustme.CA(), trustme.CA()
    own = ours.issue_cert("plane.test")
    pair = own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([pair], ours.cert_pem.bytes(), True)
    plane = stack.enter_context(closing(ControlPlane(port, credentials)))
    plane.publish("1", [config(50)])

    def write_files(trusted, issuer):
        trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
        issuer.issue_cert("limiter").private_key_and_cert_chain_pem.write_to_path(
            tmp_path / "own.pem"
        )

    tls = {
        "CONFIG_GRPC_XDS_SERVER_USE_TLS": "true",
        "CONFIG_GRPC_XDS_SERVER_TLS_SAN": "plane.test",
        "CONFIG_GRPC_XDS_SERVER_TLS_CACERT": str(tmp_path / "ca.pem"),
        "CONFIG_GRPC_XDS_CLIENT_TLS_CERT": str(tmp_path / "own.pem"),
        "CONFIG_GRPC_XDS_CLIENT_TLS_KEY": str(tmp_path / "own.pem"),
    }
    write_files(strangers, ours)
    service = start(ready=False, **tls)
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in service.log)
    assert not plane.requests

    write_files(ours, ours)
    wait_until(lambda: is_healthy(service))
    assert size(service) == 50


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_the_client_ends_with_the_service(plane, start, stop):
    plane.publish("1", [config(50)])
    service = start()
    children = psutil.Process(service.process.pid).children(recursive=True)
    getattr(service.process, stop)()

    wait_until(lambda: all(map(has_stopped, children)))
    assert "Traceback" not in service.log


def test_doctor_shows_the_version_and_any_trouble(plane, start):
    def said():
        done = run(service, "doctor")
        return done.returncode, " ".join(done.stdout.split())

    plane.publish("v41", [config(50)])
    service = start()
    code, text = said()
    assert code == 0 and "version v41 on" in text

    plane.publish("v42", [config(1), config(2)])
    answer_to(plane, "v42")
    plane.close()
    code, text = said()
    assert code == 1 and "version v41 on" in text and "control plane is away" in text
    assert "refused on" in text and "version v42: resource `test-rules`" in text
