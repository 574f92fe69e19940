"""The checkers of `make chaos`, on small made-up records."""

import pytest

from chaos import share_checker
from chaos.checker import check
from chaos.record import ADMITTED, REFUSED, Call, Period
from chaos.sites import bounds
from chaos.sites.bounds import Counts, Leeway
from chaos.sites.plan import Arrival, Visit

A, B = ("limit", "a"), ("limit", "b")
OUTCOMES = {"+": ADMITTED, "-": REFUSED, "?": "UNAVAILABLE"}


def timeline(outcomes, keys=(A,), start=0):
    """One call a second."""
    return [Call(keys, at, at + 0.1, OUTCOMES[each]) for at, each in enumerate(outcomes, start)]


def objections(calls, used, **allowances):
    return [each.partition(":")[0] for each in check(calls, 2, used, **allowances).violations]


@pytest.mark.parametrize(
    ("outcomes", "used", "expected"),
    [
        ("++-", 2, []),
        ("+++", 2, ["over-admitted"]),
        ("++", 1, ["lost counts"]),
        ("+", 2, ["overcharged"]),
        ("+-+", 2, ["refused with room left"]),
        ("?", 0, []),
        ("+?-", 2, []),
        ("?", 2, ["overcharged"]),
    ],
)
def test_one_key_of_size_two(outcomes, used, expected):
    assert objections(timeline(outcomes), {A: used}) == expected


def test_only_what_redis_may_have_lost_is_forgiven():
    found = check(timeline("+++"), 2, {A: 2}, may_lose=Period(0.9, 1.5))

    assert (found.violations, found.over_admitted) == ([], 1)
    assert objections(timeline("++++"), {A: 2}, may_lose=Period(0.9, 1.5)) == ["over-admitted"]


def test_a_refusal_must_take_nothing_in_the_end():
    calls = timeline("++") + timeline("-", (A, B), start=2)

    assert objections(calls, {A: 2, B: 0}) == []
    assert objections(calls, {A: 2, B: 1}, give_back_seconds=5) == ["overcharged"]


def test_a_cluster_may_refuse_too_readily_only_for_a_moment():
    calls = timeline("++") + timeline("+", (B,)) + timeline("-", (A, B), 2) + timeline("-", (B,), 3)

    assert objections(calls, {A: 2, B: 1}, give_back_seconds=1) == []
    assert objections(calls, {A: 2, B: 1}, give_back_seconds=0.5) == ["refused with room left"]
    assert objections(calls, {A: 2, B: 1}) == ["refused with room left"]


def outage_objections(story, used, keys=(A,), away=(), **details):
    """Judge one call a second for a limit of 4, whose share is 2.

    A word of the story is an outcome, and then the caller's number if the answer was degraded.
    """
    calls = [
        Call((A,), at, at + 0.1, OUTCOMES[word[0]], len(word) > 1, int(word[1:] or 0))
        for at, word in enumerate(story.split())
    ]
    marked = away or [call.sent for call in calls if call.is_degraded]
    outage = share_checker.Outage(marked[0], Period(marked[0], marked[-1] + 0.5), keys, **details)
    found = share_checker.check(calls, 4, {A: used}, outage)
    return [each.partition(":")[0] for each in found.violations]


@pytest.mark.parametrize(
    ("story", "used", "expected"),
    [
        ("+ + + + +0 +0 -0 +1 +1 -1 -", 4, []),
        ("+ + + + + -0", 4, ["over-admitted"]),
        ("+0 +2 +0", 3, ["over its share"]),
        ("+ + + + - +0", 4, ["passed a refusal"]),
        ("+ + + + - +1", 4, []),
        ("+0 +0", 1, ["lost counts"]),
        ("+0 +0", 3, []),
        ("+0 +0", 4, ["overcharged"]),
        ("+0 -0", 1, ["refused with room left"]),
        ("+0 + +0", 3, ["not marked"]),
        ("+0 ?0", 1, ["no verdict"]),
    ],
)
def test_one_key_through_an_outage(story, used, expected):
    assert outage_objections(story, used) == expected


def test_a_mark_needs_an_outage_of_the_keys_own_shard():
    assert outage_objections("+0", 1, keys=()) == ["marked for no cause"]
    assert outage_objections("+0 +0", 2, away=[1]) == ["marked for no cause"]


def test_a_barred_key_may_not_pass():
    assert outage_objections("+0 -0", 4, barred=[A]) == ["passed a refusal"]
    assert outage_objections("-0 -0", 4, barred=[A]) == []


def site_objections(kind, statuses, leeway=None, counts=None, stay=0.05, degraded=()):
    """Judge one user's visits, one a second. Those with the status 200 reach the application."""
    visits = [Visit(str(at), kind, "kim", at, at + 0.1, each) for at, each in enumerate(statuses)]
    arrivals = [
        Arrival(each.id, each.sent, each.sent + stay, each.sent in degraded)
        for each in visits
        if each.status == 200
    ]
    return bounds.check(visits, arrivals, leeway or Leeway(), counts or Counts()).violations


@pytest.mark.parametrize(
    ("kind", "statuses", "expected"),
    [
        ("quota", [200, 200, 200, 429], []),
        ("quota", [200] * 5, ["2 passed a spent quota limit"]),
        ("login", [200] * 4, ["1 passed a spent login limit"]),
        ("guess", [200, 200, 503, 200, 429], []),
        ("guess", [200, 429, 200], ["1 passed a ban"]),
        ("spent", [429, 200], ["1 passed a spent limit"]),
        ("denied", [403, 200], ["1 passed from a denied address"]),
        ("browse", [200, 502, 0], ["2 were turned away with room left"]),
    ],
)
def test_what_may_reach_the_application(kind, statuses, expected):
    assert site_objections(kind, statuses) == expected


def test_an_outage_of_redis_excuses_only_its_own_time_and_never_a_login():
    outage = Period(3, 3.5)

    assert site_objections("quota", [200] * 4, Leeway(unchecked=outage)) == []
    assert len(site_objections("quota", [200] * 5, Leeway(unchecked=outage))) == 1
    assert len(site_objections("login", [200] * 4, Leeway(unchecked=outage))) == 1
    assert site_objections("login", [200] * 4, Leeway(unasked=outage)) == []


def test_slots_bound_the_work_at_once_and_must_come_back():
    def objections(count, taken, leeway=None):
        return site_objections("export", [200] * count, leeway, Counts(taken), stay=10)

    assert objections(3, 0) == objections(4, None) == []
    assert objections(4, 0) == ["1 passed with every slot taken"]
    assert objections(3, 1, Leeway(slots_lost=Period(1, 1))) == []
    assert objections(3, 2, Leeway(slots_lost=Period(1, 1))) == [
        "2 slots never came back, where 1 may be lost"
    ]


@pytest.mark.parametrize(("used", "is_right"), [(7, False), (8, True), (9, True), (10, False)])
def test_each_receipt_is_settled_once(used, is_right):
    found = site_objections("generate", [200] * 3, counts=Counts(budget_used=used), degraded=[1])

    assert (found == []) == is_right


def test_nothing_excuses_a_request_of_the_flood_or_a_second_arrival():
    always, visit = Period(0, 9), Visit("1", "browse", "kim", 0, 1, 200)
    arrivals = [Arrival(id, 0, 1) for id in ("", "1", "1")]

    assert bounds.check([visit], arrivals, Leeway(always, always), Counts()).violations == [
        "1 of the flood passed a spent limit",
        "1 reached the application twice",
    ]
