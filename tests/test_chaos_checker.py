"""The checker of `make chaos`, on small made-up records."""

import pytest

from chaos.checker import check
from chaos.record import ADMITTED, REFUSED, Call, Period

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
