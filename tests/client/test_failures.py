"""Both clients, when the service is not there or not itself."""

import logging
import socket
import subprocess
import sys
import textwrap
import time

import grpc
import pytest
import trustme

from harness.processes import free_port, wait_until
from ratekeeper import TLS, ConfigurationError, RateLimited
from ratekeeper.shared.wire import field
from ratekeeper.v1.limiter_pb2 import Decision

RULES = """
domain: test
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 10/d}
  - {name: jobs, when: {job: "*"}, concurrency: 1}
"""
KIM = {"user": "kim"}


@pytest.fixture(
    params=["refused port", "silent server", "not gRPC", "garbage", "empty reply", "no Redis"]
)
def broken(request, stack, impostor, serve, proxy):
    if request.param == "refused port":
        return f"127.0.0.1:{free_port()}"
    if request.param == "silent server":
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        return f"127.0.0.1:{listener.getsockname()[1]}"
    if request.param in ("garbage", "empty reply"):
        return impostor(lambda *_: b"\xff\xff" * (request.param == "garbage"))
    service = serve(RULES, redis=proxy.url)
    proxy.close()
    return service.grpc if request.param == "no Redis" else f"127.0.0.1:{service.http_port}"


def test_the_policy_decides_and_one_line_is_logged(connect, broken, caplog):
    limiter = connect(broken, timeout=0.2, on_failure="closed")
    with caplog.at_level(logging.INFO, "ratekeeper"):
        closed = [limiter.check(KIM) for _ in range(20)]
        opened = limiter.check(KIM, on_failure="open")

    assert {(each.allowed, each.degraded, each.response.status) for each in closed} == {
        (False, True, 503)
    }
    assert closed[0].headers() == {"Retry-After": "1"}
    assert (opened.allowed, opened.degraded, opened.headers()) == (True, True, {})
    assert len(caplog.records) == 1
    with limiter.hold(KIM, on_failure="open") as decision:
        assert decision.degraded
    with pytest.raises(RateLimited):
        limiter.wait(KIM, timeout=100)


def test_a_call_is_sent_once_and_the_breaker_stops_further_ones(connect, impostor):
    received = []

    def fail(request, context):
        received.append(request)
        context.abort(grpc.StatusCode.UNAVAILABLE, "perhaps it was charged")

    limiter = connect([impostor(fail), impostor(fail)])
    assert all(limiter.check({"user": f"caller-{n}"}).degraded for n in range(100))

    checks = [each for each in received if b"caller-" in each]
    assert len(checks) == len(set(checks)) == 6


def test_a_dead_address_costs_no_decision(connect, serve):
    limiter = connect([f"127.0.0.1:{free_port()}", serve(RULES).grpc])

    assert [limiter.check(KIM).remaining for _ in range(10)] == list(range(9, -1, -1))


def test_refusals_hold_through_an_outage_and_decisions_resume(connect, serve):
    service = serve(RULES)
    limiter = connect(service)
    limiter.check(KIM, cost=9)
    with pytest.raises(RateLimited):
        limiter.wait(KIM, cost=2, timeout=1)
    assert not limiter.check(KIM, cost=99)
    service.process.kill()
    service.process.wait()
    time.sleep(1.1)

    for _ in range(5):
        known, smaller = limiter.check(KIM, cost=3), limiter.check(KIM, cost=1)
        assert (known.allowed, known.degraded, known.limit) == (False, True, "users")
        assert (smaller.allowed, smaller.degraded) == (True, True)

    serve(RULES, grpc_port=service.grpc_port)
    assert wait_until(lambda: limiter.check({"user": "bo"}).remaining) == 9


def test_releases_and_settlements_are_made_after_an_outage(connect, serve):
    service = serve(RULES)
    limiter = connect(service)
    with limiter.hold({"job": 1, **KIM}, estimate=True) as decision:
        service.process.kill()
        service.process.wait()
        assert not limiter.settle(decision, 6)

    serve(RULES, grpc_port=service.grpc_port)
    wait_until(lambda: limiter.check({"job": 1}).remaining == 1)
    wait_until(lambda: limiter.check(KIM, cost=0).remaining == 4)


def test_tls_client_certificates_and_a_token(connect, impostor, tmp_path):
    def answer(request, context):
        if ("authorization", "Bearer s3cret") not in context.invocation_metadata():
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "bad token")
        allowed = Decision(allowed=True).SerializeToString()
        return allowed if request.startswith(field(1, b"test")) else field(1, allowed)

    authority = trustme.CA()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    files = {
        "ca": authority.cert_pem,
        "cert": theirs.cert_chain_pems[0],
        "key": theirs.private_key_pem,
    }
    for name, pem in (*files.items(), ("other", trustme.CA().cert_pem)):
        pem.write_to_path(tmp_path / name)
    pair = ours.private_key_pem.bytes(), ours.cert_chain_pems[0].bytes()
    address = impostor(
        answer, grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    )
    tls = TLS(**{name: tmp_path / name for name in files})

    assert not connect(address, tls=tls, token="s3cret\n").check(KIM).degraded
    with pytest.raises(ConfigurationError, match="bad token"):
        connect(address, tls=tls, token="wrong").check(KIM)
    with pytest.raises(ConfigurationError, match="CERTIFICATE"):
        connect(address, tls=TLS(ca=tmp_path / "other")).check(KIM)


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
def test_forked_children_get_real_decisions(serve, kind):
    program = f"""
        import asyncio, os, ratekeeper
        limiter = ratekeeper.{kind}({serve(RULES).grpc!r}, domain="test", timeout=10)

        def check():
            decision = limiter.check({KIM})
            return (asyncio.run(decision) if asyncio.iscoroutine(decision) else decision).remaining

        check()
        for _ in range(4):
            if os.fork() == 0:
                os._exit(check())
        print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(4)), check())
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], timeout=60)

    assert output == b"[5, 6, 7, 8] 4\n"


ENDINGS = {
    "collected": """
        for _ in range(300):
            cycle = [work()]
            cycle.append(cycle)
            next(cycle[0], None)
        del cycle
        gc.collect()
        limiter.wait({"job": 1}, timeout=20)
    """,
    "open at exit": """
        unfinished = work()
        next(unfinished)
    """,
    "loop closed": """
        async def task():
            async with ratekeeper.AsyncClient(**options).hold({"job": 1}):
                loop.stop()
                await asyncio.sleep(60)

        loop = asyncio.new_event_loop()
        loop.create_task(task())
        loop.run_forever()
        loop.close()
        gc.collect()
        limiter.wait({"job": 1}, timeout=20)
    """,
    "forked": """
        with limiter.hold({"job": 1}):
            if os.fork() == 0:
                sys.exit()
            os.wait()
            assert not limiter.check({"job": 1})
    """,
    "closed": """
        with limiter.hold({"job": 1}):
            limiter.close()
        assert limiter.check({"job": 1})
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_unusual_ends_of_a_hold_neither_hang_nor_leak(service, ending):
    start = f"""
        import asyncio, contextlib, gc, os, sys, ratekeeper
        options = dict(address={service.grpc!r}, domain="test", timeout=10)
        limiter = ratekeeper.Client(**options)

        def work():
            with contextlib.suppress(ratekeeper.RateLimited), limiter.hold({{"job": 1}}):
                yield
    """
    program = textwrap.dedent(start) + textwrap.dedent(ENDINGS[ending])
    subprocess.run([sys.executable, "-c", program], timeout=60, check=True)


def test_an_outage_of_redis_among_unlimited_requests_is_logged_once(connect, serve, proxy, caplog):
    limiter = connect(serve(RULES, redis=proxy.url))
    proxy.close()
    for n in range(10):
        assert (limiter.check(KIM).degraded, limiter.check({"other": n}).degraded) == (True, False)

    assert len(caplog.records) == 1


def test_tls_that_cannot_work_is_loud(connect, service, write):
    with pytest.raises(ValueError, match="must be PEM"):
        connect(service, tls=TLS(ca=write("junk")))
    with pytest.raises(ConfigurationError):
        connect(service, tls=TLS()).check(KIM)
