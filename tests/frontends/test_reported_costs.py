"""A Ratekeeper-Cost header counts the same through a gateway as through the middleware."""

from decimal import Decimal

import pytest

from ratekeeper._costs import MAX_AMOUNT
from ratekeeper._responses import costs_in
from ratekeeper_server.frontends.reported_costs import reported_costs
from ratekeeper_server.model import MAX_COST

MALFORMED = (
    "a=-5",
    "a=-0",
    "a=nan",
    "a=inf",
    "a=1_000",
    "a=\u0665",
    "a=",
    "a=.",
    "5",
    "a b=5",
    "a=1, b",
)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("output=312, usd = 0.007,", {"output": 312, "usd": 0.007}),
        ("a=+5, b=5., c=.5, d=1e3, e=7E-06", {"a": 5, "b": 5, "c": 0.5, "d": 1000, "e": 0.000007}),
        ("a=1," * 40 + "a=2", {"a": 2}),
        (",".join(f"n{n}=1" for n in range(32)), {f"n{n}": 1 for n in range(32)}),
        (",".join(f"n{n}=1" for n in range(33)), {}),
        *((each, {}) for each in ("", "a=" + "1" * 300, *MALFORMED)),
    ],
)
def test_both_read_the_same_costs(header, expected):
    assert costs_in([header]) == expected
    assert reported_costs(header.encode()) == {k: Decimal(str(v)) for k, v in expected.items()}


def test_a_number_too_large_for_a_float_counts_as_the_most():
    assert costs_in(["a=1e999"]) == {"a": MAX_AMOUNT}
    assert reported_costs(b"a=1e999") == {"a": MAX_COST}


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ("output=1, usd=-5", "the cost 'usd' is negative"),
        ("usd=$5", "the cost 'usd' is not a plain number"),
        ("usd=", "the cost 'usd' has no number"),
        ("input tokens=5", "the cost 'input tokens' has a space in its name"),
        ("usd=" + "1" * 300, "the cost 'usd' is too long"),
        ("5", "is not NAME=NUMBER"),
    ],
)
def test_the_notice_gives_the_cost_and_the_reason(header, reason, caplog, monkeypatch):
    monkeypatch.setattr("ratekeeper_server.notices._last_seen", {})
    reported_costs(header.encode())
    assert reason in caplog.text
