"""Several inline limits in one check, and pauses, with both clients."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_until
from ratekeeper import ConfigurationError, Limit, Reason
from ratekeeper.testing import FakeClient, Pause
from tests.admin import run
from tests.calls import counters_in

RULES = """
domain: test
limits:
  - {name: vendor, when: {vendor: "*"}, per: vendor, rate: 9/d, pausable: true}
  - {name: banning, when: {guest: "*"}, per: guest, rate: 5/10s, block_for: 1m, pausable: true}
  - {name: users, when: {user: "*"}, per: user, rate: 10/d}
"""
KIM = {"user": "kim"}
KINDS = [
    *(Limit("9/d", algorithm=each) for each in ("fixed_window", "sliding_log", "sliding_window")),
    Limit("9/d"),
    Limit("9/d", algorithm="leaky_bucket"),
    Limit(concurrency=2),
]


@pytest.fixture
def limiter(connect, on_any_topology):
    return connect(on_any_topology)


def test_a_list_of_limits_takes_from_all_or_none(limiter):
    limits = [Limit("5/d"), Limit("2/y")]
    decisions = [limiter.check(KIM, limit=limits) for _ in range(6)]

    assert [each.allowed for each in decisions] == [True, True, False, False, False, False]
    assert [(each.limit, each.remaining) for each in decisions[:2]] == [("2/y", 1), ("2/y", 0)]
    wait_until(lambda: [each.used for each in limiter.usage(KIM, limit=limits)] == [2, 2])
    assert limiter.check(KIM, limit=Limit("5/d")).remaining == 2


def test_a_list_holds_slots_and_settles_each_rate(limiter):
    limits = [Limit("50/y"), Limit("60/y"), Limit(concurrency=20)]
    with limiter.hold(KIM, 10, limit=limits, estimate=True) as decision:
        assert [each.used for each in limiter.usage(KIM, limit=limits)] == [10, 10, 10]
        decision.used_so_far(3)

    assert [each.used for each in limiter.usage(KIM, limit=limits)] == [3, 3, 0]


def test_a_limit_that_is_listed_twice_counts_once(limiter):
    assert limiter.check(KIM, limit=[Limit("5/d"), Limit("5/d")]).remaining == 4


@pytest.mark.parametrize(
    ("limits", "error", "words"),
    [
        ([], ValueError, "empty"),
        ("5/m", TypeError, "Limit"),
        ([Limit("1/s", name="a"), Limit("9/h", name="a")], ConfigurationError, "the name `a`"),
        ([Limit(f"{n}/d") for n in range(33)], ConfigurationError, "32 inline limits"),
        ([Limit("1/s"), Limit("often")], ConfigurationError, "bad inline limit"),
    ],
)
def test_a_bad_list_is_an_error(limiter, limits, error, words):
    with pytest.raises(error, match=words):
        limiter.check(KIM, limit=limits)


@pytest.mark.parametrize("limit", KINDS, ids=lambda each: each.algorithm or each.rate or "slots")
def test_a_pause_refuses_only_its_caller_and_takes_nothing(limiter, limit):
    assert limiter.pause(KIM, 300, limit=limit)

    refusal = limiter.check(KIM, limit=limit)
    assert refusal.reason is Reason.BANNED and 290 < refusal.retry_after <= 300
    assert limiter.usage(KIM, limit=limit)[0].used == 0
    assert limiter.check({"user": "lee"}, limit=limit)


def test_a_pause_only_ever_gets_longer(limiter):
    left = []
    for seconds in 100, 100, 100, 20, 500:
        limiter.pause(KIM, seconds, limit=Limit("9/d"))
        left.append(round(limiter.usage(KIM, limit=Limit("9/d"))[0].banned_for, -1))

    assert left == [100, 100, 100, 100, 500]


def test_a_pause_ends_and_leaves_no_key(connect, service, db):
    limiter, began = connect(service), time.monotonic()
    limiter.pause(KIM, 0.3, limit=Limit("9/d"))

    assert limiter.wait(KIM, timeout=5, limit=Limit("9/d")).remaining == 8
    assert time.monotonic() - began >= 0.3
    wait_until(lambda: counters_in(db) == 1)


def test_a_rule_is_paused_only_if_it_says_so(limiter, on_any_topology):
    with pytest.raises(ConfigurationError, match="pausable: true"):
        limiter.pause(KIM, 60)
    limiter.pause({"vendor": "maps", **KIM}, 60)

    assert limiter.check(KIM) and limiter.usage({"vendor": "maps"})[0].banned_for > 50
    run(on_any_topology, "reset test vendor=maps", check=True)
    assert limiter.check({"vendor": "maps"})


def test_a_pause_outlasts_a_shorter_ban_and_the_reverse(limiter):
    for guest, seconds in ("a", 600), ("b", 10):
        assert limiter.check({"guest": guest}, 5) and not limiter.check({"guest": guest}, 5)
        limiter.pause({"guest": guest}, seconds)

    assert [round(limiter.usage({"guest": each})[0].banned_for, -1) for each in "ab"] == [600, 60]


def test_a_waiter_gives_up_a_turn_that_falls_in_a_pause(connect, service):
    limiter, queue = connect(service), Limit("1/500ms", algorithm="leaky_bucket", burst=5)
    limiter.check(KIM, limit=queue)
    with ThreadPoolExecutor() as threads:
        waiter = threads.submit(lambda: limiter.wait(KIM, limit=queue) and time.monotonic())
        wait_until(lambda: limiter.usage(KIM, limit=queue)[0].used == 2)
        paused_at = time.monotonic()
        limiter.pause(KIM, 1, limit=queue)

    assert waiter.result() >= paused_at + 1


@pytest.mark.parametrize("seconds", [-1, float("nan"), 31 * 86_400])
def test_a_bad_pause_is_an_error(limiter, seconds):
    with pytest.raises(ValueError, match="a pause lasts"):
        limiter.pause(KIM, seconds, limit=Limit("9/d"))


def test_the_double_records_pauses():
    limiter = FakeClient()
    assert limiter.pause(KIM, 1.5, limit=Limit("9/d"))
    limiter.fail()

    assert not limiter.pause(KIM, 2, limit=Limit("9/d"))
    assert limiter.pauses == [Pause(KIM, 1.5)]
