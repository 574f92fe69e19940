"""A cost whose request has no verdict yet must not get anyone banned."""

from dataclasses import replace

import pytest

from ratekeeper_server.charges import ABANDON, BANNED, CONFIRM, UNDO
from tests.lua.calls import START_US, Lua, limit

LOGIN = limit("sliding_log", "2/m", block_us=900 * 10**6)
IN_A_PART = replace(LOGIN, provisional=True)


@pytest.fixture
def lua(db):
    """Two pending costs fill the limit, and a third request is refused for that."""
    lua = Lua(db)
    results = [lua.take(each) for each in (IN_A_PART, IN_A_PART, LOGIN)]
    assert [(each.allowed, each.flags & BANNED) for each in results] == [(1, 0), (1, 0), (0, 0)]
    return lua


def test_costs_that_are_given_back_earn_no_ban(lua):
    for _ in range(2):
        lua.request([(IN_A_PART, b"", 1, UNDO), (IN_A_PART, b"", 1, CONFIRM)], taken_us=START_US)

    assert lua.passed(LOGIN, [1, 1]) == 2


def test_the_ban_is_placed_once_they_are_final(lua):
    lua.take(IN_A_PART, action=CONFIRM)
    assert not lua.take(LOGIN, 0).flags & BANNED
    lua.take(IN_A_PART, action=CONFIRM)

    assert lua.take(LOGIN, at=100).wait_us == 800 * 10**6


def test_costs_that_get_no_verdict_stay_counted_and_earn_no_ban(lua):
    lua.take(IN_A_PART, 2, action=ABANDON)

    assert [lua.take(LOGIN, at=at).wait_us // 10**6 for at in (1, 30, 59)] == [59, 30, 1]
    assert [lua.take(LOGIN, at=61).flags & BANNED for _ in range(3)] == [0, 0, BANNED]


def test_an_instance_that_dies_does_not_keep_bans_off(lua):
    assert lua.take(LOGIN, at=11).flags & BANNED
