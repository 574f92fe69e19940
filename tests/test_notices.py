"""A flood of notices fills neither the log nor the memory, and hides no later one."""

from math import inf
from types import SimpleNamespace

import pytest

from ratekeeper_server import notices


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(notices, "monotonic", lambda: clock.now)
    monkeypatch.setattr(notices, "_last_seen", {})
    monkeypatch.setattr(notices, "_lines_paid_at", -inf)
    return clock


def test_a_notice_after_a_flood_is_reported_and_logged(clock, caplog):
    for number in range(1000):
        notices.notice(f"flood {number}" + "x" * 1000)
    assert len(caplog.messages) == len(notices._last_seen) == notices.MOST
    assert max(map(len, notices._last_seen)) == notices.LONGEST

    clock.now += 1
    notices.notice("real")
    assert notices.recent()[0] == "real" and "real" not in caplog.messages
    clock.now += 3 * notices.LINE_SECONDS
    notices.notice("real")
    notices.notice("real")
    assert notices.recent() == caplog.messages[notices.MOST :] == ["real"]


def test_a_notice_that_recurs_outlasts_a_flood(clock):
    notices.notice("real")
    notices.notice("real")
    for number in range(1000):
        clock.now += 0.01
        notices.notice(f"flood {number}")
    assert notices.recent()[:2] == ["real", "flood 999"]
