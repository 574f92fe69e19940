"""What a request asks of its limits, and what each of them answers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from typing import Final

from ratekeeper_server.memo import PLANS, Memo
from ratekeeper_server.model import NO_COSTS, SECOND_US, Algorithm, Costs, Limit, OnFailure

# A charge has one of these actions. lua/extras.lua has the same numbers.
TAKE: Final = 0  # Spend the cost if the request passes. A cost of 0 only looks.
REFUND: Final = 1  # Give the cost back.
FORCE: Final = 2  # Spend the cost, even past the limit.
REDEEM: Final = 3  # Use up a receipt. If it is gone, the request's other charges are void.
UNDO: Final = 4  # Give back what was taken at a time in the job's `taken_us`.
CONFIRM: Final = 5  # A pending cost's request has had its verdict (see lua/ban.lua).
ABANDON: Final = 6  # A pending cost's request will get no verdict.
CLEAR: Final = 7  # Forget all that the bucket has counted.
ONCE: Final = 8  # Note that a report is made. If it has been before, the other charges are void.
PAUSE: Final = 9  # Refuse all for at least as many milliseconds as the cost.
RELEASE: Final = 10  # Give a claim's slots back. The subject is the claim.
RENEW: Final = 11  # Make a claim last its full length from now.

# An outcome has these flags.
OVER: Final = 1  # This limit has no room, or the lease or receipt was gone.
REFUSED: Final = 2  # The request is refused, by this limit or by another.
NEVER: Final = 4  # The cost is above the limit's size, so no wait will help.
BANNED: Final = 8
NO_ROOM: Final = 16  # The limit is closed and has no key for this caller, so nothing was charged.
UNJUDGED: Final = 32  # Neither Redis nor the standby has judged this charge.

# These are plain tuples because every request makes them. Unpack them by name.
type Charge = tuple[Limit, bytes, int, int]
"""A charge is (limit, subject, cost, action). The subject says whose count it is."""

type Outcome = tuple[int, int, int, int, int]
"""An outcome is (flags, remaining, wait_us, reset_us, delay_us), for one charge.

`wait_us` is the time until the limit has more room: enough for a retry if the charge was denied,
and otherwise one more unit. `reset_us` is the time until nothing is used. `delay_us` is the time
that a request which passed must wait for its turn.
"""

NO_OUTCOME: Final[Outcome] = 0, 0, 0, 0, 0
UNJUDGED_OUTCOME: Final[Outcome] = UNJUDGED, 0, 0, 0, 0


class Kind(Enum):
    """Says what becomes of some charges when Redis gives no answer."""

    CHECK = auto()  # They are dropped, and `on_failure` may decide.
    REPEATABLE = auto()  # They are sent again, even if they may have run: a release or a report.
    DEBT = auto()  # They are sent later if they have not run: a late charge or a settlement.
    ADJUSTMENT = auto()  # They are dropped. What a refund gives back may never have been taken.


class Plan:
    """The limits and actions of a request's charges, without the caller's part in them.

    Most requests share a few plans, so whatever follows from one is worked out only once.
    """

    __slots__ = (
        "actions",
        "enforced",
        "has_blocks",
        "has_delays",
        "has_slots",
        "kind",
        "limits",
        "local",
        "on_failure",
        "ones",
        "reporting",
        "unit_costs",
        "units",
    )

    def __init__(self, limits: tuple[Limit, ...], actions: tuple[int, ...]) -> None:
        self.limits, self.actions = limits, actions
        self.unit_costs = tuple([limit.price_at_check(1) for limit in limits])
        # Costs that are this very tuple are all takes of 1, which the tally then need not check.
        self.ones = self.unit_costs if set(self.unit_costs) == {1} and not any(actions) else None
        algorithms = [limit.algorithm for limit in limits]
        self.has_slots = Algorithm.semaphore in algorithms
        self.has_delays = Algorithm.leaky_bucket in algorithms
        # These are the positions of the limits that the response may charge or refund.
        self.reporting = [
            at for at, each in enumerate(limits) if each.needs_report and not actions[at]
        ]
        # If any limit has decimals, these make the limits' remainders comparable.
        self.units = (
            [each.unit for each in limits] if any(each.decimals for each in limits) else None
        )
        self.has_blocks = any([limit.blocked_until for limit in limits])  # noqa: C419 (faster)
        # These are the positions of the limits that can refuse.
        self.enforced = [
            position
            for position, limit in enumerate(limits)
            if not limit.shadow and limit.algorithm is not Algorithm.receipt
        ]
        self.kind = _kind(set(actions))
        # The standby judges the charges at these positions, and `on_failure` sums up the others.
        self.local = [
            at
            for at in self.enforced
            if limits[at].on_failure is OnFailure.local and not actions[at]
        ]
        policies = [limits[at].on_failure for at in self.enforced if at not in self.local]
        self.on_failure = (
            OnFailure.error if any(actions) else max(policies, default=OnFailure.allow)
        )

    def costs(self, stated: int, named: Costs = NO_COSTS) -> Sequence[int]:
        """Return what each limit takes from a request that states these costs."""
        if stated == 1 and not named:
            return self.unit_costs
        return [limit.price_at_check(stated, named) for limit in self.limits]


def _kind(actions: set[int]) -> Kind:
    if TAKE in actions:
        return Kind.CHECK
    if actions == {RELEASE} or ONCE in actions:
        return Kind.REPEATABLE
    return Kind.DEBT if actions == {FORCE} or REDEEM in actions else Kind.ADJUSTMENT


type Charges = tuple[Plan, Sequence[bytes], Sequence[int]]
"""A request's charges by column: (plan, subjects, costs)."""

_plans: Final = Memo[tuple[tuple[Limit, ...], tuple[int, ...]], Plan](PLANS)


def plan_of(limits: tuple[Limit, ...], actions: tuple[int, ...] = ()) -> Plan:
    """Return the plan for these limits. Without actions, each is a take."""
    key = limits, actions or (TAKE,) * len(limits)
    return _plans.get(key) or _plans.keep(key, Plan(*key), 400 + 32 * len(limits))


NO_CHARGES: Final[Charges] = plan_of(()), (), ()

_TRIAL_LIMIT: Final = Limit(
    counter=b"trial",
    label="(doctor)",
    algorithm=Algorithm.token_bucket,
    size=1000,
    count=1,
    period_us=2 * SECOND_US,
)
TRIAL: Final = Plan((_TRIAL_LIMIT,), (TAKE,))
"""Health is tried with this plan. Its keys last two seconds, and no rule can name them."""


@lru_cache(maxsize=16_384)
def by_hash(limit: Limit) -> Limit:
    """Return the limit for subjects that `OverrideTable.hashed` has made."""
    return replace(limit, is_hashed=True)


def by_column(charges: Iterable[Charge]) -> Charges:
    if columns := list(zip(*charges, strict=True)):
        limits, subjects, costs, actions = columns
        return plan_of(limits, actions), subjects, costs
    return NO_CHARGES


def as_refused(outcomes: list[Outcome]) -> list[Outcome]:
    """Mark every outcome of a request that one of its parts has refused."""
    return [(each[0] | REFUSED, *each[1:]) for each in outcomes]


def one_by_one(charges: Charges) -> list[Charge]:
    plan, subjects, costs = charges
    return list(zip(plan.limits, subjects, costs, plan.actions, strict=True))
