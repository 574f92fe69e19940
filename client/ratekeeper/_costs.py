"""Checks and compares the costs that callers state."""

from collections.abc import Mapping
from decimal import Decimal
from math import inf
from numbers import Real
from operator import index
from typing import Any, Final

type Amount = int | float | Decimal
type Cost = Amount | Mapping[str, Amount]
"""A cost is one amount, or amounts by name for the limits that have `counts`."""
type Price = int | tuple[tuple[str, float], ...]
"""A price is a checked cost that can be a key: a whole number, or sorted names and amounts."""

PLAIN: Final = ""  # The service reads the amount of this name as the plain cost.
MAX_AMOUNT: Final = 2**63  # This is above any limit, and fits every field.


def amounts_of(cost: Cost) -> dict[str, float]:
    """Return a cost's amounts by name. Raises ValueError or TypeError, which names the bad one."""
    stated = cost if isinstance(cost, Mapping) else {PLAIN: cost}
    return {name: _amount(name, amount) for name, amount in stated.items()}


def _amount(name: object, amount: Any) -> float:
    if not isinstance(name, str):
        raise TypeError(f"the name of a cost must be text, not {name!r}")
    which = f"the cost {name!r}" if name else "a cost"
    if hasattr(amount, "__index__"):
        amount = index(amount)
    elif not isinstance(amount, Real | Decimal):
        raise TypeError(f"{which} must be an int, a float or a Decimal, not {amount!r}")
    # A Decimal that is not a number raises an error of its own when it is compared.
    if (isinstance(amount, Decimal) and amount.is_nan()) or amount < 0 or not amount < inf:
        raise ValueError(f"{which} must be finite and not negative, but is {amount}")
    return plain_number(float(min(amount, MAX_AMOUNT)))


def plain_number(number: float) -> float:
    """Return a whole number as an int, so that it prints without a point."""
    return int(number) if number.is_integer() else number


def price_of(cost: Cost) -> Price:
    amounts = amounts_of(cost)
    plain = amounts.get(PLAIN)
    return plain if len(amounts) == 1 and isinstance(plain, int) else tuple(sorted(amounts.items()))


def nothing_of(price: Price) -> Price:
    """Return the settlement that gives back all that a price states."""
    return 0 if isinstance(price, int) else tuple((name, 0) for name, _ in price)


def no_cost(cost: Cost) -> Cost:
    """Return the cost with which `settle` gives back all of an estimate."""
    return dict.fromkeys(amounts_of(cost), 0)


def is_at_least(price: Price, other: Price) -> bool:
    """Return whether no limit would take less for `price` than for `other`."""
    if isinstance(price, int) and isinstance(other, int):
        return price >= other
    taken = _taken(price)
    return all(taken.get(name, 0) >= amount for name, amount in _taken(other).items())


def _taken(price: Price) -> dict[str, float]:
    return {PLAIN: price} if isinstance(price, int) else {PLAIN: 1, **dict(price)}
