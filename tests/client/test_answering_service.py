"""The client must not apply its own policy in place of a service that is answering."""

import asyncio
import gc
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_until
from harness.servers import RATEKEEPER
from harness.topologies import cluster
from ratekeeper import AsyncClient, Client, Reason
from tests.calls import check, metric

RULES = """
domain: test
access: [{deny: 192.0.2.0/24}]
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 10/d}
  - {name: logins, when: {login: "*"}, per: login, rate: 10/d, on_failure: deny}
  - {name: strict, when: {strict: "*"}, rate: 10/d, count_denied: true}
"""
KIM = {"user": "kim"}


def tally(decisions):
    """Return how many were allowed, and how many a failure policy decided."""
    return sum(map(bool, decisions)), sum(each.degraded for each in decisions)


def gather(address, attributes, count, **options):
    async def burst():
        async with AsyncClient(address, domain="test", **options) as limiter:
            return await asyncio.gather(*[limiter.check(attributes) for _ in range(count)])

    return asyncio.run(burst())


def freeze(service, stack):
    service.process.send_signal(signal.SIGSTOP)
    stack.callback(service.process.send_signal, signal.SIGCONT)


@pytest.fixture
def busy_threads(stack):
    is_done = threading.Event()

    def spin():
        while not is_done.is_set():
            pass

    def start():
        pool = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(is_done.set)
        for _ in range(4):
            pool.submit(spin)

    return start


def test_without_redis_logins_and_denied_addresses_stay_refused(connect, serve, proxy):
    limiter = connect(serve(RULES, redis=proxy.url))
    proxy.close()

    for n in range(30):
        assert tally([limiter.check({"user": n}) for _ in range(4)]) == (4, 4)
        login, denied = limiter.check({"login": n}), limiter.check({"client_ip": f"192.0.2.{n}"})
        assert (login.allowed, login.reason) == (False, Reason.UNAVAILABLE)
        assert (denied.allowed, denied.reason) == (False, Reason.DENIED)


def test_a_service_that_returns_without_redis_closes_the_breaker(connect, serve, proxy):
    service = serve(RULES, redis=proxy.url)
    limiter = connect(service)
    service.process.kill()
    service.process.wait()
    proxy.close()
    assert all(limiter.check({"login": n}) for n in range(5))

    serve(RULES, redis=proxy.url, grpc_port=service.grpc_port, ready=False)
    wait_until(lambda: not limiter.check({"login": "kim"}))


def test_a_frozen_shard_costs_the_others_no_verdict(connect, serve, stack, tmp_path):
    redis = stack.enter_context(cluster(tmp_path, has_replicas=False))
    service = serve(RULES, redis=redis.url)
    limiter, frozen = connect(service), redis.primaries[0]
    on_frozen, healthy = [], []
    for user in range(40):
        keys = frozen.run("DBSIZE")
        limiter.check({"user": user}, cost=10)
        (on_frozen if frozen.run("DBSIZE") > keys else healthy).append({"user": user})
    frozen.pause()

    for attributes in healthy:
        assert tally([limiter.check(each) for each in on_frozen[:4]]) == (4, 4)
        assert limiter.check(attributes).reason == Reason.RATE


def test_an_instance_without_redis_is_avoided_until_it_has_it_again(connect, serve, proxy):
    cut_off, sound = serve(RULES, "--redis-timeout", 0.2, redis=proxy.url), serve(RULES)
    limiter = connect([cut_off.grpc, sound.grpc])
    proxy.replies_flow.clear()
    assert tally([limiter.check({"user": n}) for n in range(20)]) == (20, 1)

    proxy.replies_flow.set()
    wait_until(lambda: check(cut_off, "login=kim").allowed)
    sound.process.kill()
    assert wait_until(lambda: limiter.check(KIM, cost=0).remaining) == 10


def test_a_frozen_instance_costs_one_verdict(connect, serve, stack):
    frozen, sound = serve(RULES), serve(RULES)
    limiter = connect([frozen.grpc, sound.grpc], timeout=1)
    freeze(frozen, stack)

    assert tally([limiter.check({"user": n}) for n in range(20)]) == (20, 1)


def test_a_frozen_instance_behind_a_shared_name_is_left_out(serve, stack):
    frozen, sound = serve(RULES), serve(RULES)
    # One target with several addresses is what a DNS name comes to.
    limiter = Client([f"ipv4:{frozen.grpc},{sound.grpc}"], domain="test", timeout=1)
    (endpoint,) = stack.enter_context(limiter)._connected().transport._endpoints
    wait_until(lambda: limiter.check(KIM, cost=0) and metric(frozen, "requests_total"))
    freeze(frozen, stack)
    wait_until(lambda: limiter.check(KIM, cost=0).degraded)
    wait_until(lambda: not endpoint.is_suspect)

    assert tally([limiter.check({"user": n}) for n in range(20)]) == (20, 0)


def test_a_burst_of_tasks_is_decided_by_the_service(service):
    # With the default timeout, this would be a test of how soon a loaded machine runs the service.
    assert tally(gather(service.grpc, KIM, 10_000, timeout=10)) == (10, 0)


@pytest.mark.parametrize("way", ["future", "_blocking"])
def test_a_garbage_collection_does_not_use_up_a_calls_timeout(service, stack, way):
    pauses = [1.2]

    def pause_once_the_deadline_is_fixed(phase, info):
        frames = traceback.walk_stack(None)
        if pauses and any(f.f_code.co_name == way and "state" in f.f_locals for f, _ in frames):
            time.sleep(pauses.pop())

    stack.callback(gc.set_threshold, *gc.get_threshold())
    stack.callback(gc.callbacks.remove, pause_once_the_deadline_is_fixed)
    gc.callbacks.append(pause_once_the_deadline_is_fixed)
    gc.set_threshold(1, 10**6, 10**6)

    assert tally(gather(service.grpc, KIM, 64, timeout=1)) == (10, 0)
    assert gc.isenabled()


def test_one_slow_moment_does_not_open_the_breaker(service, stack):
    async def bursts():
        async with AsyncClient(service.grpc, domain="test", timeout=1) as limiter:
            freeze(service, stack)
            lost = await asyncio.gather(*[limiter.check({"user": n}) for n in range(200)])
            service.process.send_signal(signal.SIGCONT)
            return lost, await asyncio.gather(*[limiter.check(KIM) for _ in range(200)])

    assert list(map(tally, asyncio.run(bursts()))) == [(200, 200), (10, 0)]


def test_a_burst_at_a_silent_service_waits_for_three_windows_only(impostor, stack):
    received, is_over = [], threading.Event()
    address = impostor(lambda request, _: received.append(request) or is_over.wait(), threads=64)
    stack.callback(is_over.set)

    assert tally(gather(address, KIM, 10_000, on_failure="closed")) == (0, 10_000)
    assert sum(each.count(b"kim") for each in received) <= 4 * 256


def test_threads_beside_busy_ones_are_decided_by_the_service(service, busy_threads):
    busy_threads()
    # The threads' own waits outlast this timeout. The default's would also catch a busy machine.
    with (
        Client(service.grpc, domain="test", timeout=0.3) as limiter,
        ThreadPoolExecutor(16) as pool,
    ):
        decisions = list(pool.map(lambda _: limiter.check({"strict": 1}), range(128)))

    assert tally(decisions) == (10, 0)


def test_beside_busy_threads_a_silent_service_still_opens_the_breaker(service, busy_threads, stack):
    freeze(service, stack)
    busy_threads()
    with Client(service.grpc, domain="test", on_failure="closed") as limiter:
        assert tally([limiter.check(KIM) for _ in range(3)]) == (0, 3)
        assert limiter._connected().transport.is_away


@pytest.mark.parametrize("lost", ["service", "Redis"])
def test_a_block_that_has_ended_stays_ended_in_an_outage(connect, serve, proxy, lost):
    service = serve(RULES, redis=proxy.url)
    limiter = connect(service)
    block = "override", "set", "test", "user=kim", "--block", "--for", "3s"
    subprocess.run([RATEKEEPER, *block, "--admin", service.admin], check=True, capture_output=True)
    assert limiter.check(KIM).reason == Reason.BANNED
    wait_until(lambda: check(service, "user=kim").allowed)
    time.sleep(1)
    if lost == "Redis":
        proxy.close()
    else:
        service.process.kill()

    assert tally([limiter.check(KIM) for _ in range(5)]) == (5, 5)


def test_a_denial_holds_through_an_outage_but_never_comes_back(connect, serve, clock):
    service = serve(RULES)
    limiter = connect(service)
    persistent, occasional = {"client_ip": "192.0.2.1"}, {"client_ip": "192.0.2.2"}
    assert tally([limiter.check(persistent), limiter.check(occasional)]) == (0, 0)
    service.process.kill()

    for _ in range(5):
        clock[0] += 1.5
        assert limiter.check(persistent).reason == Reason.DENIED
    assert limiter.check(occasional).allowed


def test_a_denial_ends_once_a_service_without_redis_lets_the_caller_by(
    connect, serve, proxy, write, clock
):
    service = serve(RULES, redis=proxy.url)
    limiter, caller = connect(service), {"client_ip": "192.0.2.1", **KIM}
    assert limiter.check(caller).reason == Reason.DENIED
    write(RULES.replace("192.0.2.0/24", "198.51.100.1"))
    wait_until(lambda: check(service, "client_ip=192.0.2.1").allowed)
    proxy.close()
    clock[0] += 1.5

    assert tally([limiter.check(caller)]) == (1, 1)


def test_a_lifted_refusal_is_forgotten_even_if_a_larger_cost_is_refused(connect, serve, db, clock):
    service = serve(RULES)
    limiter = connect(service)
    assert [limiter.check(KIM, cost).allowed for cost in (10, 5)] == [True, False]
    db.flushall()
    check(service, "user=kim", cost=5)
    assert not limiter.check(KIM, cost=6)
    service.process.kill()
    clock[0] += 1.5

    assert tally([limiter.check(KIM, cost=5)]) == (1, 1)
