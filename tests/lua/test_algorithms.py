"""Timelines: the real Lua, at chosen times."""

from dataclasses import replace
from datetime import datetime

import pytest

from ratekeeper_server.charges import FORCE, REDEEM, REFUND, RELEASE, RENEW, TAKE
from ratekeeper_server.model import MAX_COST, Calendar
from tests.lua.calls import ALGORITHMS, RATED, RECEIPT, START_US, Lua, Request, limit

S = 1_000_000


@pytest.fixture
def lua(db):
    return Lua(db)


def commands_run(db):
    return sum(each["calls"] for each in db.info("commandstats").values())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("count", [1, 10])
def test_exactly_the_limit_passes_at_one_instant(lua, algorithm, count):
    assert lua.passed(limit(algorithm, f"{count}/m"), [0] * 50) == count


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_oversized_request_burns_nothing(lua, algorithm):
    results = [lua.take(limit(algorithm), cost) for cost in (8, 5, MAX_COST, 1)]

    assert [(each.allowed, each.remaining) for each in results] == [
        *((True, 2), (False, 2), (False, 2), (True, 1))
    ]
    assert [each.never for each in results] == [False, False, True, False]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_look_spends_nothing_and_is_refused_when_nothing_is_left(lua, db, algorithm):
    made = limit(algorithm)
    assert lua.take(made, 0)[:2] == (0, 10)
    assert db.dbsize() == 0

    lua.take(made, 10)
    assert not lua.take(made, 0).allowed
    assert lua.take(replace(made, peer=True), 0).allowed


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_lowered_limit_applies_to_what_is_used(lua, algorithm):
    lua.take(limit(algorithm, "100/h"), 3)

    assert lua.passed(limit(algorithm, "5/h"), [0] * 9) == 2


@pytest.mark.parametrize("algorithm", RATED)
def test_a_slower_rate_keeps_the_key_longer_even_if_all_is_refused(lua, db, algorithm):
    lua.take(limit(algorithm, "10/m"), 10)

    assert not lua.take(limit(algorithm, "10/h")).allowed
    assert db.ttl(db.randomkey()) >= 3600


def test_each_algorithm_has_its_own_state(lua):
    assert [lua.take(limit(algorithm), 10).allowed for algorithm in ALGORITHMS] == [True] * len(
        ALGORITHMS
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_key_expires_when_it_has_nothing_to_say(lua, db, algorithm):
    request = Request([(limit(algorithm, "10/d"), b"", 4, TAKE)])
    [[result]] = lua.batch([request], None)

    assert db.pttl(db.randomkey()) == pytest.approx(result.reset_us / 1000, abs=5000)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("step", [1, 5, 86_400 * 400])
def test_a_clock_that_steps_back_gives_nothing_and_locks_nobody_out(lua, algorithm, step):
    made = limit(algorithm, "10/m")
    lua.take(made, 10, at=0.5)

    assert lua.passed(made, [0.5 - step + second for second in range(6)]) == 0
    assert lua.take(made, 10, at=125 - step).allowed


@pytest.mark.parametrize("algorithm", RATED)
def test_a_refund_stops_at_zero_and_makes_no_key(lua, db, algorithm):
    made = limit(algorithm)
    assert lua.take(made, 3, action=REFUND).remaining == 10
    assert db.dbsize() == 0

    lua.take(made, 5)
    assert [lua.take(made, 3, action=REFUND).remaining for _ in range(2)] == [8, 10]
    assert db.dbsize() == 0


@pytest.mark.parametrize("algorithm", RATED)
@pytest.mark.parametrize("action", [TAKE, FORCE])
def test_huge_costs_never_wrap_round(lua, algorithm, action):
    made = limit(algorithm, count_denied=True)
    for second in range(3):
        lua.batch([Request([(made, b"", MAX_COST, action)])] * 128, START_US + second * S)

    assert lua.take(made, at=4)[:2] == (3, 0)


def test_tokens_return_steadily_under_traffic(lua):
    assert lua.passed(limit("token_bucket", "10/30s"), range(60)) == 29


def test_a_bucket_does_not_jump_back_to_full(lua):
    assert lua.passed(limit("token_bucket", "3/s"), [tenth / 10 for tenth in range(100)]) == 32


@pytest.mark.parametrize("rate", ["2000/s", "1000000/s", "90000000/s"])
def test_high_rates_still_limit(lua, rate):
    assert lua.passed(limit("token_bucket", rate, size=5), [0] * 6) == 5


def test_one_a_year_is_exact_to_the_microsecond(lua):
    made = limit("token_bucket", "1/y")
    lua.take(made)

    assert lua.take(made, at=1).wait_us == (365 * 86_400 - 1) * S


def test_refused_attempts_shut_a_bucket_for_a_bounded_time(lua):
    made = limit("token_bucket", "5/m", count_denied=True)

    assert lua.passed(made, [0] * 200) == 5
    assert lua.take(made).wait_us == 72 * S


def test_every_window_admits_its_count_under_steady_traffic(lua):
    made = limit("fixed_window", "5/2s")

    for start in range(0, 10, 2):
        assert lua.passed(made, [start + tenth / 10 for tenth in range(20)]) == 5


def test_a_log_has_no_double_burst_at_a_boundary(lua):
    made = limit("sliding_log", "5/m")

    assert lua.passed(made, [59] * 5 + [61] * 5 + [118.999999]) == 5
    assert lua.passed(made, [119] * 9) == 5


def test_a_flood_does_not_grow_a_log(lua, db):
    lua.passed(limit("sliding_log", "5/h", count_denied=True), range(200))

    assert db.llen(db.randomkey()) == 5 + 1


def test_a_long_log_takes_few_steps_even_when_most_of_it_expires(lua, db):
    made = limit("sliding_log", "100000/d")
    with db.pipeline(transaction=False) as pipeline:
        for index in range(100_000):
            request = Request([(made, b"", 1, TAKE)])
            pipeline.execute_command(*lua.command([request], START_US + index * 1000))
        pipeline.execute()

    for at, cost, left in (200, 70_000, 0), (86_499, 1, 99_000), (86_600, 1, 99_998):
        before = commands_run(db)
        assert lua.take(made, cost, at).remaining == left
        assert commands_run(db) - before < 80
    assert db.llen(db.randomkey()) == 2 + 1


def test_dead_holders_free_their_slots_under_constant_traffic(lua):
    made = limit("semaphore", "2/10s")

    assert [at for at in range(25) if lua.take(made, at=at).allowed] == [0, 1, 10, 11, 20, 21]


def test_a_double_release_frees_one_slot(lua):
    made = limit("semaphore", "2/10s")
    leases = [lua.take(made).allowed and lua.last.claims for _ in range(2)]
    for at in 8, 16:
        assert [lua.on_lease(claims, RENEW, at) for claims in leases] == [True, True]
    assert lua.passed(made, [20] * 10) == 0

    assert [lua.on_lease(leases[0], RELEASE, 20) for _ in range(2)] == [True, False]
    assert lua.passed(made, [20] * 10) == 1


def test_a_lease_that_ran_out_cannot_be_renewed(lua):
    lua.take(limit("semaphore", "1/10s"))

    assert not lua.on_lease(lua.last.claims, RENEW, at=10)


def test_a_lease_returns_as_many_slots_as_it_took(lua):
    made = limit("semaphore", "10/m")
    lua.take(made, 1)
    lua.take(made, 7)
    lua.on_lease(lua.last.claims, RELEASE)

    assert lua.take(made, 0).remaining == 9


def test_many_leases_that_end_together_are_cleared_over_a_few_calls(lua):
    made = limit("semaphore", "2560/m")
    for _ in range(20):
        lua.batch([Request([(made, b"", 1, TAKE)]) for _ in range(128)], START_US)

    assert [lua.take(made, 0, at=60).remaining for _ in range(3)] == [1000, 2000, 2560]


def test_a_batch_reads_a_key_once_and_writes_it_once(lua, db):
    db.config_resetstat()
    lua.batch([Request([(limit("token_bucket", "500/m"), b"", 1, TAKE)])] * 128, START_US)

    stats = db.info("commandstats")
    assert (stats["cmdstat_mget"]["calls"], stats["cmdstat_set"]["calls"]) == (1, 1)


def test_a_much_lower_rate_shuts_nobody_out_for_weeks(lua):
    lua.take(limit("token_bucket", "10000/h"), 5000)

    assert lua.take(limit("token_bucket", "10/h")).wait_us == 66 * 60 * S


def test_a_debt_is_paid_in_full(lua):
    made = limit("token_bucket", "10/h")
    lua.take(made, 109, action=FORCE)

    assert [lua.take(made, at=at).wait_us for at in (0, 3600)] == [36_000 * S, 32_400 * S]


def test_a_leaky_bucket_gives_nginxs_results(lua):
    def five_at_once(made):
        results = [lua.take(made) for _ in range(5)]
        return [each.delay_us / S if each.allowed else None for each in results]

    assert five_at_once(limit("leaky_bucket", "1/s", counter=b"a")) == [0, None, None, None, None]
    assert five_at_once(limit("leaky_bucket", "1/s", size=4)) == [0, 1, 2, 3, None]
    assert five_at_once(limit("token_bucket", "1/s", size=4)) == [0, 0, 0, 0, None]


def test_a_delay_that_the_caller_cannot_take_is_refused_and_costs_nothing(lua):
    made = limit("leaky_bucket", "1/s", size=9)
    results = [lua.take(made, max_delay_us=1.5 * S) for _ in range(4)]

    assert [
        (each.allowed, (each.delay_us if each.allowed else each.wait_us) / S) for each in results
    ] == [*((True, 0), (True, 1), (False, 0.5), (False, 0.5))]


def test_a_sliding_window_keeps_a_hammering_client_out(lua):
    made = limit("sliding_window", "20/10s", count_denied=True)

    assert lua.passed(made, [tenth / 10 for tenth in range(0, 600, 4)]) == 20
    assert lua.take(made, at=65).allowed


def test_a_sliding_window_says_when_a_request_would_fit(lua):
    made = limit("sliding_window", "60/m")
    assert lua.passed(made, range(60)) == 60
    lua.passed(made, range(60, 73))

    assert 0 < lua.take(made, 2, at=72).wait_us <= (1 + 60 / 32) * S


def test_a_sliding_window_has_constant_memory(lua, db):
    lua.passed(limit("sliding_window", "1000000/m"), [tenth / 10 for tenth in range(1500)])

    assert db.strlen(db.randomkey()) <= 7 + 33 * 13


def seconds_from_start(text):
    return datetime.fromisoformat(text).timestamp() - START_US / S


@pytest.mark.parametrize(
    ("rate", "calendar", "boundary", "next_boundary"),
    [
        ("1/mo", Calendar("UTC", months=1), "2027-02-01T00:00Z", "2027-03-01T00:00Z"),
        ("1/3mo", Calendar("Asia/Tokyo", months=3), "2027-01-01T00:00+09", "2027-04-01T00:00+09"),
        ("1/y", Calendar("UTC", months=12), "2028-01-01T00:00Z", "2029-01-01T00:00Z"),
        ("1/w", Calendar("UTC", days=7), "2027-01-04T00:00Z", "2027-01-11T00:00Z"),
        # A day of 23 hours, and one whose midnight does not exist.
        ("1/d", Calendar("Europe/Berlin", days=1), "2027-03-28T00:00+01", "2027-03-29T00:00+02"),
        ("1/d", Calendar("America/Havana", days=1), "2025-03-09T01:00-04", "2025-03-10T00:00-04"),
    ],
)
def test_a_fixed_window_follows_the_calendar(lua, rate, calendar, boundary, next_boundary):
    made = limit("fixed_window", rate, calendar=calendar)
    turn, next_turn = seconds_from_start(boundary), seconds_from_start(next_boundary)
    results = [lua.take(made, at=at) for at in (turn - 1, turn - 0.5, turn, next_turn - 1)]

    assert [each.allowed for each in results] == [True, False, True, False]
    assert [each.reset_us / S for each in results] == [1, 0.5, next_turn - turn, 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_ban_outlasts_the_limit_and_is_not_prolonged(lua, algorithm):
    made = limit(algorithm, "2/m", block_us=900 * S)
    lua.take(made, 2)
    assert lua.take(made, 0).wait_us <= 60 * S  # a look earns none

    assert [lua.take(made, at=at).wait_us / S for at in (1, 500, 900)] == [900, 401, 1]
    assert lua.take(made, at=600, subject=b"other").allowed
    assert lua.take(made, at=901).allowed


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_log", "sliding_window"])
def test_a_refund_does_not_leak_into_a_later_window(lua, algorithm):
    made = limit(algorithm, "10/m")
    lua.request([(made, b"", 8, TAKE), (RECEIPT, b"", 1, TAKE)], at=1)
    lua.take(made, 10, at=70)

    assert lua.request([(RECEIPT, b"", 0, REDEEM), (made, b"", 8, REFUND)], at=71)[1].remaining == 0


def test_old_receipts_do_not_add_up_to_a_burst(lua):
    made = limit("token_bucket", "100/100s")
    for at in 0, 100, 200:
        lua.request([(made, b"", 100, TAKE), (RECEIPT, b"%d" % at, 1, TAKE)], at)
    lua.take(made, 70, at=270)
    refunds = [[(RECEIPT, b"%d" % at, 0, REDEEM), (made, b"", 100, REFUND)] for at in (0, 100, 200)]

    assert [lua.request(each, at=270)[1].remaining for each in refunds] == [0, 0, 30]


def test_a_cost_that_could_never_fit_earns_no_ban(lua):
    made = limit("token_bucket", "5/m", block_us=900 * S)

    assert [lua.take(made, cost).allowed for cost in (6, 5)] == [False, True]
