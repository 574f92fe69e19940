"""The httpx transports and the requests adapter, against a vendor on loopback."""

import asyncio
import io
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from email.utils import formatdate
from functools import partial

import httpx
import pytest

from harness.processes import ROOT, free_port, wait_until
from ratekeeper import AsyncClient, ConfigurationError, Limit, RateLimited, Reason
from ratekeeper._vendors.limits import stages_of
from ratekeeper._vendors.lines import lines_of
from ratekeeper.httpx import AsyncPacedTransport, PacedTransport
from ratekeeper.requests import PacedAdapter
from ratekeeper.testing import FakeAsyncClient, FakeClient
from ratekeeper.v1 import limiter_pb2 as pb
from tests.client.vendor import WAYS, Vendor, async_http, caller, limiter_at, session_with
from tests.docs import code_blocks

RULES = (
    code_blocks("docs/vendors.md", "yaml")[0].replace("shop", "test")
    + """
  - {name: short, when: {queue: short}, rate: 10/s, algorithm: leaky_bucket, burst: 1}
"""
)
FAST = Limit("1000/s")
SLOT = Limit(concurrency=1)
NOW = {"Retry-After": 0}
KEY = {"vendor": "maps"}


@pytest.fixture(params=WAYS)
def paced(request, stack, service):
    def paced(limit=FAST, address=service.grpc, **options):
        return caller(stack, request.param, address, limit, **options)

    return paced


@pytest.fixture
def limiter(stack, service):
    return limiter_at(stack, service.grpc)


def refusal_of(call, *args):
    with pytest.raises(RateLimited) as refused:
        call(*args)
    return refused.value.decision


def used(limiter, limit):
    return [each.used for each in limiter.usage(KEY, limit=stages_of(limit, 0.25).every)]


@pytest.mark.parametrize("block", code_blocks("docs/vendors.md", "python"), ids=range(3))
def test_the_examples_run(service, vendor, block, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    vendor.script.append((429, NOW))
    block = block.replace('"127.0.0.1:8081"', f'"{service.grpc}", timeout=10')
    exec(block.replace("http://127.0.0.1:9000", vendor.url).replace("60/m", "600/m"), {})

    assert vendor.statuses == [429, 200, 200, 200]


def test_twenty_processes_keep_to_the_limit_and_pause_together(service, stack):
    vendor = stack.enter_context(closing(Vendor(count=10, period=0.25)))
    vendor.refuse(call=25, seconds=1)
    workers = [sys.executable, "-m", "tests.client.apps.vendor_workers", service.grpc, vendor.url]
    subprocess.run([*workers, "10/250ms", "3", "0.75"], check=True, cwd=ROOT)

    refused = [each for each in vendor.arrivals if each.status == 429]
    served = [each.path for each in vendor.arrivals if each.status == 200]
    # Only a call that was already on its way can be refused after the first.
    assert refused[0] is vendor.arrivals[25] and refused[-1].at < refused[0].at + 0.75
    assert set(Counter(each.path for each in refused).values()) == {1}
    assert sorted(Counter(served).values()) == [3] * 20
    assert len(set(served[:40])) == 20


def test_a_plain_rate_has_no_burst_and_a_count_for_each_host(paced, vendor, stack):
    other = stack.enter_context(closing(Vendor()))
    call = paced(Limit("60/h"), max_wait=5)
    assert call(vendor.url).status_code == call(other.url).status_code == 200

    refusal = refusal_of(call, vendor.url)
    assert (refusal.reason, refusal.limit) == (Reason.TOO_LATE, "60/h")
    assert vendor.statuses == [200]


def test_the_three_ways_share_one_count(service, vendor, stack):
    first, *others = [caller(stack, way, service.grpc, Limit("9/h"), max_wait=1) for way in WAYS]
    first(vendor.url)

    assert [refusal_of(call, vendor.url).limit for call in others] == ["9/h", "9/h"]


@pytest.mark.parametrize(
    ("rate", "count", "period"),
    [("60/m", 60, 60), ("1,000 per hour", 1000, 3600), ("20r/10s", 20, 10), ("2/1m30s", 2, 90)],
)
def test_the_jitter_lengthens_a_rates_period(limiter, rate, count, period):
    decision = limiter.check(KEY, limit=stages_of(Limit(rate), 0.25).every)

    assert decision._rate == (count, period * 1000 + 250)


@pytest.mark.parametrize("rate", ["often", "60/", "60", "60/5"])
def test_a_bad_rate_is_an_error(service, stack, vendor, rate):
    with pytest.raises(ConfigurationError, match="bad inline limit"):
        caller(stack, "httpx", service.grpc, Limit(rate))(vendor.url)


def test_a_quota_beside_the_pace_is_not_spread_out(paced, vendor):
    call = paced([Limit("4/d"), Limit("3/10ms")], max_wait=30, jitter=0)
    assert [call(vendor.url).status_code for _ in range(4)] == [200] * 4

    assert refusal_of(call, vendor.url).limit == "4/d"


def test_attributes_choose_the_count_or_none(paced, vendor):
    def by_path(request):
        path = str(request.url).removeprefix(vendor.url)
        return None if path == "/free" else {"path": path}

    call = paced(Limit("1/h"), attributes=by_path, max_wait=1)
    for path in "/a", "/b", "/free", "/free":
        call(vendor.url + path)

    assert refusal_of(call, vendor.url + "/a").limit == "1/h"


def test_each_redirect_takes_a_turn_and_gives_its_slot_back(paced, vendor, limiter):
    limits = [Limit("9/d", algorithm="sliding_log"), SLOT]
    vendor.script += [(302, {"Location": "/next"})] * 2

    assert paced(limits, attributes=KEY, max_wait=5)(vendor.url).status_code == 200
    assert used(limiter, limits) == [3, 0]


def test_a_429_pauses_the_other_workers(paced, vendor):
    vendor.script.append((429, {"Retry-After": 100}))
    assert paced(max_wait=5)(vendor.url).status_code == 429

    refusal = refusal_of(paced(max_wait=5), vendor.url)
    assert refusal.reason is Reason.BANNED and 90 < refusal.retry_after <= 100


def test_five_workers_that_hear_the_same_pause_do_not_add_it_up(service, vendor, limiter):
    vendor.script += [(429, {"Retry-After": 100})] * 5
    vendor.before_answer = partial(threading.Barrier(5).wait, 20)

    def work(_):
        with ExitStack() as stack:
            return caller(stack, "httpx", service.grpc, FAST, retries=0)(vendor.url).status_code

    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(work, range(5))) == [429] * 5
    assert 90 < limiter.usage({"host": vendor.host}, limit=FAST)[0].banned_for <= 100


SUNDAY = "Sun, 06 Nov 1994 08:49:37 GMT"


@pytest.mark.parametrize(
    ("status", "headers", "options", "pauses"),
    [
        (429, {"retry-after": "3"}, {}, [3]),
        (429, {"Retry-After": "1.5"}, {}, [1.5]),
        (429, {"Retry-After": "9" * 400}, {}, [300]),
        (429, {"Retry-After": "90"}, {"max_pause": 20}, [20]),
        (429, {"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": SUNDAY}, {}, [30]),
        (429, {"Retry-After": "Sunday, 06-Nov-94 08:50:07 GMT", "Date": SUNDAY}, {}, [30]),
        (429, {"Retry-After": "Sun Nov  6 08:50:07 1994", "Date": SUNDAY}, {}, [30]),
        (429, {"Retry-After": SUNDAY, "Date": "today"}, {}, [0]),
        *[(429, {"Retry-After": each}, {}, [10]) for each in ("", "-1", "nan", "soon", "1 Jan 0")],
        (429, {}, {"default_pause": 2}, [2]),
        (503, {"Retry-After": "3"}, {}, [3]),
        (503, {}, {}, []),
        (301, {"Retry-After": "3"}, {}, []),
        (420, {}, {"pause_on": [420]}, [10]),
        (403, {"Retry-After": "3"}, {"pause_on_retry_after": [403]}, [3]),
    ],
)
def test_the_length_of_a_pause(status, headers, options, pauses):
    assert pauses_after(httpx.Response(status, headers=headers), **options) == pauses


def test_a_date_is_judged_by_our_clock_if_the_vendor_shows_none():
    headers = {"Retry-After": formatdate(time.time() + 100, usegmt=True)}

    assert pauses_after(httpx.Response(429, headers=headers)) == [pytest.approx(95, abs=5)]


def pauses_after(response, **options):
    fake, inner = FakeClient(), httpx.MockTransport(lambda _: response)
    transport = PacedTransport(fake, FAST, transport=inner, retries=0, **options)
    assert httpx.Client(transport=transport).get("http://vendor.test:80/") is response
    assert fake.held == 0 and fake.calls[0].attributes == {"host": "vendor.test"}
    return [each.seconds for each in fake.pauses]


@pytest.mark.parametrize(
    ("script", "body", "statuses"),
    [
        ([(429, NOW)], lambda: b"order", [429, 200]),
        ([(429, NOW)] * 4, lambda: None, [429] * 3),
        ([(429, NOW)], lambda: iter([b"or", b"der"]), [429]),
        ([(429, {"Retry-After": 301})], lambda: None, [429]),
        ([(503, NOW)], lambda: None, [503, 200]),
        ([(503, NOW)], lambda: b"order", [503]),
    ],
)
def test_a_call_is_repeated_only_if_that_is_safe(paced, vendor, script, body, statuses):
    vendor.script += script
    response = paced([FAST, Limit(concurrency=2)], max_wait=600)(vendor.url, body())

    assert vendor.statuses == statuses
    assert (response.status_code, response.content) == (statuses[-1], b"{}")
    assert {each.body for each in vendor.arrivals} == {b"order" if body() else b""}


def test_requests_rewinds_a_file_for_its_retry(service, stack, vendor):
    vendor.script.append((429, NOW))
    caller(stack, "requests", service.grpc, FAST)(vendor.url, io.BytesIO(b"order"))

    assert [each.body for each in vendor.arrivals] == [b"order", b"order"]


def test_without_the_service_a_worker_pauses_by_itself(paced, vendor):
    call = paced(address=f"127.0.0.1:{free_port()}", max_wait=5)
    vendor.refuse(call=0, seconds=0.2)
    call(vendor.url)
    vendor.refuse(call=2, seconds=100)
    call(vendor.url)

    assert refusal_of(call, vendor.url).reason is Reason.BANNED
    assert vendor.statuses == [429, 200, 429]


def test_a_pause_outlasts_the_service_but_not_a_reset(vendor, stack):
    fake = FakeClient()
    vendor.refuse(call=0, seconds=100)

    def call():
        return session_with(stack, PacedAdapter(fake, FAST, max_wait=1)).get(vendor.url)

    call()
    call()  # The double allows this, as the service does after a reset.
    fake.fail()
    assert refusal_of(call).reason is Reason.BANNED and len(vendor.arrivals) == 2


def test_a_closed_policy_sends_nothing_without_the_service(paced, vendor):
    call = paced(address=f"127.0.0.1:{free_port()}", on_failure="closed")

    assert refusal_of(call, vendor.url).reason is Reason.UNAVAILABLE and not vendor.arrivals


def test_a_pausable_rule_pauses_everyone_and_another_only_this_worker(paced, vendor, caplog):
    for attributes, is_shared in ({"host": "api.example.com"}, True), ({"queue": "short"}, False):
        first, second = [paced(None, attributes=attributes, max_wait=5) for _ in range(2)]
        vendor.script.append((429, {"Retry-After": 100}))

        assert first(vendor.url).status_code == 429
        assert refusal_of(first, vendor.url).reason is Reason.BANNED
        assert ("pausable" not in caplog.text) == is_shared
        if is_shared:
            assert refusal_of(second, vendor.url).reason is Reason.BANNED
        else:
            assert second(vendor.url).status_code == 200


@pytest.mark.parametrize("limit", [None, SLOT], ids=["full queue", "slot"])
def test_busy_workers_do_not_starve_the_others(service, vendor, limit):
    def work(number):
        with ExitStack() as stack:
            call = caller(stack, "httpx", service.grpc, limit, attributes={"queue": "short"})
            while len({each.path for each in vendor.arrivals}) < 5 and len(vendor.arrivals) < 150:
                call(f"{vendor.url}/{number}")

    with ThreadPoolExecutor(5) as threads:
        list(threads.map(work, range(5)))
    assert len(vendor.arrivals) < 150


def test_a_streamed_response_keeps_its_slot_until_it_is_read_or_closed(
    service, stack, vendor, limiter
):
    http = httpx.Client(transport=PacedTransport(limiter, SLOT, attributes=KEY))
    session = session_with(stack, PacedAdapter(limiter, SLOT, attributes=KEY))
    held = []
    with http, http.stream("GET", vendor.url):
        held += used(limiter, SLOT)
    for end in lambda each: each.content, lambda each: each.close():
        response = session.get(vendor.url, stream=True)
        held += used(limiter, SLOT)
        end(response)
        held += used(limiter, SLOT)

    async def stream():
        http = async_http(stack, service.grpc, SLOT, attributes=KEY)
        async with http, http.stream("GET", vendor.url):
            return used(limiter, SLOT)

    assert held + asyncio.run(stream()) + used(limiter, SLOT) == [1, 1, 0, 1, 0, 1, 0]


def test_a_failed_call_gives_its_slot_back(paced, limiter):
    with pytest.raises((httpx.ConnectError, OSError)):
        paced(SLOT, attributes=KEY)(f"http://127.0.0.1:{free_port()}")

    assert used(limiter, SLOT) == [0]


def test_the_tasks_of_a_process_go_in_order_through_a_pause(service):
    limit, sent = Limit("100/s"), []

    def answer(request):
        sent.append(int(request.url.path[1:]))
        return httpx.Response(429 if len(sent) == 5 else 200, headers={"Retry-After": "0.1"})

    async def main(limiter):
        transport = AsyncPacedTransport(limiter, limit, transport=httpx.MockTransport(answer))
        async with limiter, httpx.AsyncClient(transport=transport) as http:
            await asyncio.gather(*[http.get(f"http://vendor.test/{n}") for n in range(30)])

    with ExitStack() as stack:
        asyncio.run(main(limiter_at(stack, service.grpc, AsyncClient)))
    assert sent == [*range(30), 4]


def test_cancelled_tasks_waste_one_turn_and_keep_no_slot(service, stack, vendor, limiter):
    limits = [Limit("60/h"), Limit(concurrency=5)]

    async def main():
        async with async_http(stack, service.grpc, limits, attributes=KEY) as http:
            await http.get(vendor.url)
            tasks = [asyncio.create_task(http.get(vendor.url)) for _ in range(200)]
            await asyncio.to_thread(wait_until, lambda: used(limiter, limits) == [2, 1])
            for task in reversed(tasks):
                task.cancel()
            await asyncio.wait(tasks)
            return all(task.cancelled() for task in tasks)

    assert asyncio.run(main())
    wait_until(lambda: used(limiter, limits) == [2, 0])


def test_a_call_that_is_still_in_line_at_max_wait_is_refused(vendor, limiter, stack):
    patient, hasty = [
        session_with(stack, PacedAdapter(limiter, SLOT, attributes=KEY, max_wait=each))
        for each in (None, 0.1)
    ]
    lines = lines_of(limiter)._lines
    with ThreadPoolExecutor() as threads, limiter.hold(KEY, limit=SLOT):
        first = threads.submit(patient.get, vendor.url)
        wait_until(lambda: any(each._places for each in list(lines.values())))
        assert refusal_of(hasty.get, vendor.url).reason is Reason.TOO_LATE

    assert first.result().status_code == 200 and len(vendor.arrivals) == 1


@pytest.mark.parametrize(("jitter", "turns"), [(60, 1), (1e-9, 2)])
def test_a_call_that_wakes_later_than_the_jitter_takes_one_new_turn(stack, vendor, jitter, turns):
    fake = FakeClient()
    fake._answer_with(pb.Decision(allowed=True, delay_ms=1))
    session_with(stack, PacedAdapter(fake, FAST, jitter=jitter)).get(vendor.url)

    assert sum(each.cost for each in fake.calls) == turns and vendor.statuses == [200]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"limiter": FakeAsyncClient()}, TypeError),
        ({"limit": "60/m"}, TypeError),
        ({"limit": []}, ValueError),
        ({"timeout": 5}, TypeError),
        ({"pause_on": ["429"]}, TypeError),
        *[({each: -1}, ValueError) for each in ("jitter", "max_wait", "max_pause", "retries")],
    ],
)
def test_a_bad_option_is_an_error_at_once(arguments, error):
    with pytest.raises(error):
        PacedAdapter(**{"limiter": FakeClient(), **arguments})


def test_the_client_imports_neither_library():
    program = "import sys, ratekeeper; print({'httpx', 'requests', 'gevent'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
