import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, wraps
from math import inf
from queue import Empty, SimpleQueue
from typing import ParamSpec, Self, TypeVar

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._codec import parse_one
from ratekeeper._costs import Amount, Cost
from ratekeeper._failures import Unavailable
from ratekeeper._hold import Hold
from ratekeeper._lag import MAX_ALLOWANCE
from ratekeeper._types import Attributes, Decision, Limit, Policy, Usage

P = ParamSpec("P")
R = TypeVar("R")


class Client(BaseClient):
    """Make one and share it: it is safe across threads and forks, and connects on first use."""

    def check(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        limit: Limit | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> Decision:
        """Decide one request, and charge it if it passes. Concurrency limits are only looked at.

        cost: a number, or numbers by name for the limits that have `counts`. 0 only looks.
        limit: used instead of the domain's rules.
        estimate: the cost is to be replaced later, by `settle`.
        max_delay: refuse rather than sleep longer than this for a leaky bucket.
        """
        decision = _decide(
            self._prepare(attributes, cost, limit, on_failure, False, estimate, max_delay)
        )
        if decision.delay:
            time.sleep(decision.delay)
        return decision

    @contextmanager
    def hold(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        limit: Limit | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> Iterator[Decision]:
        """As `check`, and keep slots of concurrency limits for the block. Raises RateLimited.

        estimate: however the block ends, settle with what `Decision.used_so_far` was last told.
        """
        check = self._prepare(attributes, cost, limit, on_failure, True, estimate, max_delay)
        decision = _decide(check)
        hold = Hold(check, decision)
        try:
            if decision.delay:
                time.sleep(decision.delay)
            yield hold.begin()
        except GeneratorExit:
            hold.abandon()
            raise
        finally:
            # The calls are waited for, so that the caller's next request finds what they freed.
            calls, results = hold.end(), SimpleQueue[object]()
            for start in calls:
                start(results.put)
            with suppress(Empty):
                for _ in calls:
                    results.get(timeout=self._target.timeout + MAX_ALLOWANCE + 1)

    def wait(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        timeout: float | None = None,
        limit: Limit | None = None,
        estimate: bool = False,
        on_failure: Policy | None = None,
    ) -> Decision:
        """Block until allowed. Raises RateLimited as soon as that cannot be within the timeout."""
        give_up_at = inf if timeout is None else time.monotonic() + timeout
        while True:
            left = give_up_at - time.monotonic()
            if decision := self.check(
                attributes,
                cost,
                limit=limit,
                estimate=estimate,
                max_delay=left,
                on_failure=on_failure,
            ):
                return decision
            time.sleep(pause_before_retry(decision, give_up_at))

    def settle(self, decision: Decision, cost: Cost) -> bool:
        """Replace an estimate by the true cost. Returns whether this call did so."""
        return bool(_result_of(partial(self._settle, decision, cost)))

    def report(
        self,
        decision: Decision,
        status: int | None = None,
        costs: Mapping[str, Amount] | None = None,
    ) -> bool:
        """Say how a request's response turned out. Returns whether the service took this report.

        status: for the limits that have `count_on`, `refund_on` or `reset_on`.
        costs: those that the check did not name. An estimate is replaced by `settle` instead.
        """
        return bool(_result_of(partial(self._report, decision, status, costs)))

    def usage(self, attributes: Attributes, *, limit: Limit | None = None) -> list[Usage]:
        """Show what a caller has used of each limit, and spend nothing. Raises Unavailable."""
        return _result_of(partial(self._usage, attributes, limit))

    def limit(
        self,
        attributes: Attributes | Callable[..., Attributes],
        cost: Cost = 1,
        *,
        limit: Limit | None = None,
        on_failure: Policy | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Run a function under `hold`. A callable makes the attributes from its arguments."""

        def decorate(function: Callable[P, R]) -> Callable[P, R]:
            check_decorated(function, is_async=False)

            @wraps(function)
            def limited(*args: P.args, **kwargs: P.kwargs) -> R:
                chosen = attributes_for(attributes, *args, **kwargs)
                with self.hold(chosen, cost, limit=limit, on_failure=on_failure):
                    return function(*args, **kwargs)

            return limited

        return decorate

    def close(self) -> None:
        """Drop the connections. A later call would open new ones."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _result_of(start: Callable[[Callable[[R | Exception], object]], object]) -> R:
    """Start a call, and wait for what it passes to its callback."""
    results: SimpleQueue[R | Exception] = SimpleQueue()
    start(results.put)
    if isinstance(result := results.get(), Exception):
        raise result
    return result


def _decide(check: Decision | Check) -> Decision:
    if isinstance(check, Decision):
        return check
    try:
        return check.conclude(check.session.transport.call("Check", check.request, parse_one))
    except Unavailable as error:
        return check.conclude(error)
