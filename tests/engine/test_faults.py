"""What callers get when Redis misbehaves, and when the service stops."""

import signal
import socket
import threading
import time
from collections import Counter

import grpc
import httpx
import pytest
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from bench import load
from harness.processes import free_port, wait_until
from harness.servers import local_redis
from ratekeeper.v1.envoy_pb2 import RateLimitResponse
from tests.calls import (
    METHOD,
    OK,
    OVER,
    ask,
    channel,
    descriptor,
    error_of,
    method,
    metric,
    passes,
    remaining,
    request,
)

RULES = """
domain: test
descriptors:
  - {key: user, rate_limit: {rate: 5/d}}
  - {key: many, rate_limit: {rate: 100000/y, algorithm: fixed_window}}
  - {key: slot, rate_limit: {concurrency: 1}}
"""
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE


def recovered(service):
    return wait_until(lambda: not error_of(remaining, service, "user=kim"))


def test_a_flushed_script_is_loaded_again(serve, db):
    service = serve(RULES)
    ask(service, "user=kim", hits_addend=2)
    db.script_flush()
    calls = [method(service).future(request("many=1")) for _ in range(500)]

    assert {call.code() for call in calls} == {grpc.StatusCode.OK}
    assert (remaining(service, "user=kim"), remaining(service, "many=1")) == (3, 99_500)


def test_a_call_whose_reply_is_lost_is_charged_once(serve, proxy):
    service = serve(RULES, redis=proxy.url + "?retry_on_timeout=true")
    proxy.drop_next_reply = True

    assert error_of(ask, service, "user=kim", "slot=1").code() == UNAVAILABLE
    assert remaining(service, "user=kim") == 4
    assert remaining(service, "slot=1") == 1  # nobody learnt of its lease


def test_a_silent_redis_gives_unavailable_before_the_deadline(serve, proxy):
    service = serve(RULES, "--redis-timeout", "60", redis=proxy.url)
    proxy.replies_flow.clear()

    # Any later, and the code would be DEADLINE_EXCEEDED.
    assert error_of(ask, service, "slot=1", timeout=1.5).code() == UNAVAILABLE
    assert error_of(ask, service, "user=kim", timeout=1.5).code() == UNAVAILABLE
    proxy.replies_flow.set()
    wait_until(lambda: remaining(service, "slot=1") == 1)
    assert remaining(service, "user=kim") == 5  # it never left the queue
    assert metric(service, "unavailable_total") == 2


def test_an_instance_that_was_frozen_does_not_blame_redis(serve, proxy, db):
    service = serve(RULES, "--redis-timeout", "3", redis=proxy.url)
    proxy.replies_flow.clear()
    call = method(service).future(request("user=kim"))
    wait_until(db.dbsize)
    service.process.send_signal(signal.SIGSTOP)
    time.sleep(3.5)
    service.process.send_signal(signal.SIGCONT)
    time.sleep(0.05)  # A call that was written just before the freeze is answered after it.
    proxy.replies_flow.set()

    assert call.result().statuses[0].limit_remaining == 4
    assert "Redis is unavailable" not in service.log


def test_a_release_during_an_outage_is_finished_after_it(serve, proxy):
    service = serve(RULES, "--redis-timeout", "0.5", redis=proxy.url)
    lease = ask(service, "slot=1").dynamic_metadata["lease"]
    proxy.replies_flow.clear()

    assert error_of(ask, service, "user=kim", timeout=None).code() == UNAVAILABLE
    assert error_of(ask, service, f"ratekeeper.lease={lease}").code() == UNAVAILABLE
    assert httpx.get(f"{service.http}/healthcheck").status_code == 200
    assert passes(service, "unmatched=1")
    proxy.replies_flow.set()
    recovered(service)
    assert remaining(service, "slot=1") == 1
    assert service.log.count("Redis is unavailable") == 1


def test_a_slot_is_freed_if_its_caller_left_before_the_answer(serve, proxy, db):
    service = serve(RULES, "--redis-timeout", "60", redis=proxy.url)
    proxy.replies_flow.clear()
    call = method(service).future(request("slot=1"))
    wait_until(db.dbsize)
    call.cancel()
    assert passes(service, "unmatched=1")  # the reset has arrived
    proxy.replies_flow.set()

    wait_until(lambda: db.dbsize() == 0)


def test_the_service_waits_for_redis_and_outlives_it(serve, tmp_path):
    port = free_port()
    service = serve(RULES, redis=f"redis://127.0.0.1:{port}", ready=False)
    sent = {"domain": "test", "descriptors": [{"entries": [{"key": "user"}]}]}
    assert httpx.get(f"{service.http}/healthcheck").status_code == 503

    for _ in range(2):
        assert error_of(ask, service, "user=kim").code() == UNAVAILABLE
        assert httpx.post(f"{service.http}/json", json=sent).status_code == 503
        with local_redis(tmp_path / "redis", port=port):
            recovered(service)
            assert ask(service, "user=kim").statuses[0].limit_remaining == 4
            wait_until(lambda: httpx.get(f"{service.http}/healthcheck").status_code == 200)


def test_a_connection_closed_while_idle_fails_no_call(serve, db):
    service = serve(RULES)
    db.client_kill_filter(_type="normal")
    wait_until(lambda: any(each["cmd"] == "evalsha" for each in db.client_list()))

    assert passes(service, "user=kim")


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        ("REPLICAOF 127.0.0.1 {unused}", "REPLICAOF NO ONE"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
    ],
)
def test_a_redis_that_cannot_write_gives_no_verdicts(serve, stack, tmp_path, fault, cure):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    service, admin = serve(RULES, redis=url), redis.Redis.from_url(url)
    admin.execute_command(*fault.format(unused=free_port()).split())

    assert error_of(remaining, service, "user=kim").code() == UNAVAILABLE
    admin.execute_command(*cure.split())
    recovered(service)


def test_evictions_show_in_the_metrics(serve, stack, tmp_path):
    options = "--maxmemory", "3mb", "--maxmemory-policy", "volatile-lru"
    url = stack.enter_context(local_redis(tmp_path / "redis", *options))
    service = serve(RULES, "--redis-memory", "0", redis=url)

    for start in range(0, 25_000, 250):
        assert passes(service, *[f"many={n}" for n in range(start, start + 250)])
    assert metric(service, "redis_evicted_keys_total") > 0


def test_callers_that_speak_nonsense_are_cut_off(serve):
    service = serve(RULES)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    for sent in b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", preface + b"\xff" * 100:
        with socket.create_connection(("127.0.0.1", service.grpc_port), timeout=10) as caller:
            caller.sendall(sent)
            try:
                while caller.recv(1000):
                    pass
            except ConnectionResetError:
                pass

    assert passes(service, "user=kim")
    assert "Traceback" not in service.log


def test_sigterm_answers_the_calls_in_flight(serve, proxy, db):
    service = serve(RULES, "--redis-timeout", "60", redis=proxy.url)
    health = health_pb2_grpc.HealthStub(channel(service.grpc)).Watch(
        health_pb2.HealthCheckRequest()
    )
    assert next(health).status == health_pb2.HealthCheckResponse.SERVING
    proxy.replies_flow.clear()
    call = method(service).future(request("user=kim"))
    wait_until(db.dbsize)

    service.process.send_signal(signal.SIGTERM)
    assert [each.status for each in health] == [health_pb2.HealthCheckResponse.NOT_SERVING]
    threading.Timer(0.2, proxy.replies_flow.set).start()

    assert call.result().statuses[0].limit_remaining == 4
    assert service.process.wait(10) == 0
    assert "Traceback" not in service.log


def test_an_outage_loses_no_release_and_makes_no_refund(serve, stack, tmp_path):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    service, admin = serve(RULES, redis=url), redis.Redis.from_url(url)
    lease = ask(service, "slot=1", "user=kim").dynamic_metadata["lease"]
    admin.config_set("maxmemory", 1)

    # The release is the very call that finds Redis gone.
    assert error_of(ask, service, f"ratekeeper.lease={lease}").code() == UNAVAILABLE
    assert error_of(ask, service, descriptor("user=kim", is_negative_hits=True))
    wait_until(lambda: "Redis is unavailable" in service.log)
    assert error_of(ask, service, "many=1 ratekeeper.settle=1")
    admin.config_set("maxmemory", 0)

    recovered(service)
    assert [remaining(service, each) for each in ("slot=1", "user=kim", "many=1")] == [1, 4, 99_999]


def test_a_json_caller_that_leaves_frees_its_slot(serve, proxy, db):
    service = serve(RULES, "--redis-timeout", "60", redis=proxy.url)
    proxy.replies_flow.clear()
    with pytest.raises(httpx.TimeoutException):
        sent = {"domain": "test", "descriptors": [{"entries": [{"key": "slot"}]}]}
        httpx.post(f"{service.http}/json", json=sent, timeout=0.3)
    wait_until(db.dbsize)
    httpx.get(f"{service.http}/livez")  # by now the server has seen it go
    proxy.replies_flow.set()

    wait_until(lambda: db.dbsize() == 0)


def flood(service, entry, timeout_ms):
    """Sends 16,000 calls at once, and counts the replies by their verdict."""
    callers = [load.Connection(service.grpc_port, METHOD, timeout_ms) for _ in range(8)]
    run = load.Run([None] * 16_000)
    for caller in callers:
        caller.flush()
    service.process.send_signal(signal.SIGSTOP)  # so that all the calls are there at once
    for position, caller in enumerate(callers):
        for index in range(position, 16_000, 8):
            caller.call(index, request(entry).SerializeToString(), 0)
        caller.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        caller.flush()
    service.process.send_signal(signal.SIGCONT)
    for caller in callers:
        with caller.socket:
            caller.socket.settimeout(20)
            while caller.open:
                caller.read(run)  # which fails on GOAWAY
    return Counter(
        each and RateLimitResponse.FromString(each[5:]).overall_code for each in run.replies
    )


def test_a_flood_is_decided_whole_while_its_deadline_allows(serve):
    service = serve(RULES, "--redis-timeout", "60")

    assert flood(service, "user=1", timeout_ms=30_000) == {OK: 5, OVER: 15_995}


# A flood that outlasts this time is shed, and how long one lasts depends on the machine.
ONLY_BURSTS = """
from ratekeeper_server.engine import overload
overload._LASTING_SECONDS += 60
"""


def test_on_failure_answers_the_calls_of_a_flood_that_cannot_be_decided_in_time(
    serve, write, proxy
):
    rules = "{domain: test, descriptors: [{key: user, rate_limit: {rate: 0/d, on_failure: deny}}]}"
    env = {"PYTHONPATH": str(write(ONLY_BURSTS, "site/sitecustomize.py").parent)}
    service = serve(rules, "--redis-timeout", "60", env=env, redis=proxy.url)
    assert flood(service, "user=1", timeout_ms=5) == {OVER: 16_000}
    before = metric(service, "degraded_total")

    proxy.replies_flow.clear()
    assert flood(service, "user=1", timeout_ms=5) == {OVER: 16_000}
    proxy.replies_flow.set()
    assert metric(service, "degraded_total") == before + 16_000
