"""When calls are refused unread. Each row is (time, backlog, seconds waited, whether shed)."""

import pytest

from ratekeeper_server.engine import overload

TIMEOUT = 0.02
LATE_FOR_HALF_A_SECOND = [(tenths / 10, 0, 0.03, False) for tenths in range(5)]


@pytest.mark.parametrize(
    "timeline",
    [
        [(0, 10_000, 0.019, False), (1, 10_000, 0.019, False)],
        [(0, 0, 0.03, False), (0.3, 0, 0.03, False), (0.6, 0, 0.03, False)],
        [*LATE_FOR_HALF_A_SECOND, (0.55, 0, 0.03, True), (0.6, 0, 0.005, True)],
        [*LATE_FOR_HALF_A_SECOND, (0.55, 0, 0.03, True), (0.6, 500, 0, True), (0.6, 0, 0, False)],
        [*LATE_FOR_HALF_A_SECOND, (0.55, 0, 0.03, True), (0.8, 500, 0.005, False)],
    ],
    ids=["never late", "bursts", "lasting", "only while behind", "calm again"],
)
def test_only_lasting_lateness_sheds(timeline, monkeypatch):
    state = overload.Overload()
    for now, backlog, waited, is_shed in timeline:
        monkeypatch.setattr(overload, "monotonic", lambda now=now: now)
        assert state.must_shed(backlog, TIMEOUT, waited) == is_shed, now
        assert not state.must_shed(backlog, 6, waited)  # A patient caller is only slowed down.
