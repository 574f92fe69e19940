"""An override's rate counts in a layer, and the limit goes on counting beneath it."""

from dataclasses import replace
from math import inf
from random import Random

import pytest

from ratekeeper_server.charges import FORCE, REFUND, TAKE, UNDO
from ratekeeper_server.limiter.override_terms import Terms, overridden
from tests.lua.calls import RATED, START_US, Lua, Request, limit

HOUR = 3600


@pytest.fixture
def lua(db):
    return Lua(db)


def under(made, *rates):
    """The first rate is in force, and the others return after it."""
    return overridden(made, tuple((Terms(rate=rate), inf) for rate in rates))


def sized(algorithm, rate):
    """A leaky bucket would otherwise have room for one."""
    return limit(algorithm, rate, has_burst=algorithm == "leaky_bucket")


@pytest.mark.parametrize("algorithm", RATED)
@pytest.mark.parametrize("rate", ["100/s", "2/30d", "2/s", "1000000/30d", "500/365d", "0/s"])
def test_a_spent_quota_is_still_spent_after_an_override(lua, algorithm, rate):
    quota = sized(algorithm, "50/30d")
    lua.take(quota, 50)
    for at in 10, 11, 12:
        lua.take(under(quota, rate), at=at)

    assert lua.passed(quota, [20] * 5 + [HOUR] * 5) == 0


@pytest.mark.parametrize("algorithm", RATED)
def test_what_an_override_admits_counts_towards_the_limit(lua, algorithm):
    quota = sized(algorithm, "50/30d")
    lua.take(quota, 10)

    assert lua.passed(under(quota, "5/s"), range(10, 40)) == 30
    assert lua.passed(quota, [60] * 30) == 10


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_log", "sliding_window"]
)
def test_a_spent_quota_does_not_hold_back_the_override(lua, algorithm):
    quota = limit(algorithm, "50/30d")
    lua.take(quota, 50)
    fast = under(quota, "20/m")

    assert [lua.passed(fast, [at] * 30) for at in range(HOUR, 2 * HOUR, 180)] == [20] * 20


def test_the_last_minute_of_an_hour_has_its_own_count(lua):
    per_minute = under(limit("fixed_window", "100/h"), "5/m")

    assert [lua.passed(per_minute, [minute * 60] * 9) for minute in range(57, 62)] == [5] * 5


@pytest.mark.parametrize("algorithm", RATED)
def test_a_short_override_forgives_nothing_of_a_standing_one(lua, algorithm):
    written = limit(algorithm, "10/m", size=40, has_burst=algorithm == "leaky_bucket")
    contract = under(written, "30/30d")
    assert lua.take(contract, contract.size).allowed
    assert lua.take(under(written, "100/s", "30/30d"), at=HOUR).allowed

    assert lua.passed(contract, [HOUR + 10] * 5) == 0


def test_a_bucket_that_was_used_between_two_overrides_starts_from_that(lua):
    written = limit("token_bucket", "10/d")
    lua.take(under(written, "25/d"), 1)
    lua.take(written, 9)

    assert lua.passed(under(written, "25/d"), [0] * 30) == 15


def test_a_debt_outlasts_an_override(lua):
    written = limit("token_bucket", "10/h")
    lua.take(written, 109, action=FORCE)
    lua.take(under(written, "1000/h"))

    assert lua.take(written).wait_us == 101 * 360 * 10**6


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_log", "sliding_window"]
)
def test_late_charges_and_refunds_reach_the_limit_beneath(lua, algorithm):
    written = limit(algorithm, "50/30d")
    for cost, action in (20, TAKE), (7, FORCE), (12, REFUND):
        lua.take(under(written, "100/m"), cost, action=action)

    assert lua.take(written, 0).remaining == 35


@pytest.mark.parametrize("algorithm", RATED)
@pytest.mark.parametrize("seed", range(4))
def test_an_override_never_leaves_more_than_the_limit_alone_would(db, algorithm, seed):
    """Whatever passed under overrides is forced on a twin, which then has at least as much left."""
    random, lua, now = Random(seed), Lua(db), START_US
    written, twin = (limit(algorithm, "60/h", counter=name) for name in (b"a", b"b"))
    for _ in range(150):
        now += random.choice([0, 10**6, 10**8])
        rates = random.sample(["100/s", "3/h", "600/h", "5/m", "90/d"], random.randrange(3))
        batch = [Request([(under(written, *rates) if rates else written, b"", 2, TAKE)])] * 2
        passed = sum(results[0].allowed for results in lua.batch(batch, now))
        room = lua.batch([Request([(twin, b"", 0, TAKE)])], now)[0][0].remaining
        forced = Request([(twin, b"", min(2 * passed, room), FORCE)])
        [[alone], [kept]] = lua.batch([forced, Request([(written, b"", 0, TAKE)])], now)
        assert kept.remaining <= alone.remaining


@pytest.mark.parametrize("algorithm", RATED)
def test_estimates_that_are_settled_under_an_override_forgive_nothing(lua, algorithm):
    written = sized(algorithm, "10/d")
    lua.take(written, 10)
    fast = replace(under(written, "1000/s"), size=100)
    taken_at = [at for at in range(10, 70) if lua.take(fast, 100, at=at).allowed]
    for at in taken_at:
        lua.take(fast, 100, at=100, action=UNDO, taken_us=START_US + at * 10**6)

    assert len(taken_at) > 50 and lua.passed(written, [200] * 5) == 0


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_log", "sliding_window"]
)
def test_a_second_override_starts_from_all_that_the_first_admitted(lua, algorithm):
    written = limit(algorithm, "10/d")
    lua.take(under(written, "20/m"), 15)

    assert lua.passed(under(written, "25/d"), [0] * 20) == 10


@pytest.mark.parametrize(
    "algorithm", ["token_bucket", "fixed_window", "sliding_log", "sliding_window"]
)
def test_an_override_that_returns_counts_what_was_used_meanwhile(lua, algorithm):
    written = limit(algorithm, "10/d")
    for made, cost in (under(written, "12/2d"), 2), (written, 8):
        lua.take(made, cost)

    assert [lua.passed(under(written, "12/2d"), [0] * 9) for _ in "12"] == [2, 0]
