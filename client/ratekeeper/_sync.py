import queue  # gevent may patch its classes after our import, so they are looked up at each use.
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, wraps
from math import inf
from typing import ParamSpec, Self, TypeVar

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._codec import parse_one
from ratekeeper._costs import Amount, Cost, no_cost
from ratekeeper._failures import Unavailable
from ratekeeper._hold import Hold, owes_nothing
from ratekeeper._lag import MAX_ALLOWANCE
from ratekeeper._reads import Filtered
from ratekeeper._types import Attributes, Decision, Limits, Policy, Reason, Usage

P = ParamSpec("P")
R = TypeVar("R")


class Client(BaseClient):
    """Make one and share it: it is safe across threads and forks, and connects on first use."""

    def check(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> Decision:
        """Decide one request, and charge it if it passes. Concurrency limits are only looked at.

        cost: a number, or numbers by name for the limits that have `counts`. 0 only looks.
        limit: used instead of the domain's rules. All of a list are charged, or none.
        estimate: the cost is to be replaced later, by `settle`.
        max_delay: refuse rather than sleep longer than this for a leaky bucket.
        """
        decision = _decide(
            self._prepare(attributes, cost, limit, on_failure, False, estimate, max_delay)
        )
        if decision.delay:
            time.sleep(decision.delay)
        return decision

    def hold(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> AbstractContextManager[Decision]:
        """As `check`, and keep slots of concurrency limits for the block. Raises RateLimited.

        estimate: however the block ends, settle with what `Decision.used_so_far` was last told.
        """
        return self._hold(attributes, cost, limit, on_failure, estimate, max_delay)

    @contextmanager
    def _hold(
        self,
        attributes: Attributes | Filtered,
        cost: Cost,
        limit: Limits | None,
        on_failure: Policy | None,
        estimate: bool,
        max_delay: float | None,
        more: bytes = b"",
    ) -> Iterator[Decision]:
        """As `hold`, with what the framework adapters add. `_prepare` describes that."""
        check = self._prepare(attributes, cost, limit, on_failure, True, estimate, max_delay, more)
        decision = _decide(check)
        if owes_nothing(decision):
            yield decision
            return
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
            calls, results = hold.end(), queue.SimpleQueue[object]()
            for start in calls:
                start(results.put)
            with suppress(queue.Empty):
                for _ in calls:
                    results.get(timeout=self._target.timeout + MAX_ALLOWANCE + 1)

    def wait(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        timeout: float | None = None,
        limit: Limits | None = None,
        estimate: bool = False,
        on_failure: Policy | None = None,
    ) -> Decision:
        """Block until allowed. Raises RateLimited as soon as that cannot be within the timeout.

        A turn in a leaky bucket is given up if a pause has begun by the time that it comes.
        """
        give_up_at = inf if timeout is None else time.monotonic() + timeout
        while True:
            left = give_up_at - time.monotonic()
            decision = self.check(
                attributes,
                cost,
                limit=limit,
                estimate=estimate,
                max_delay=left,
                on_failure=on_failure,
            )
            if decision.delay:
                look = self.check(attributes, 0, limit=limit)
                if look.reason is Reason.BANNED:
                    if estimate:
                        self.settle(decision, no_cost(cost))
                    decision = look
            if decision:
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

    def usage(self, attributes: Attributes, *, limit: Limits | None = None) -> list[Usage]:
        """Show what a caller has used of each limit, and spend nothing. Raises Unavailable."""
        return _result_of(partial(self._usage, attributes, limit))

    def pause(self, attributes: Attributes, seconds: float, *, limit: Limits | None = None) -> bool:
        """Refuse these attributes in every process for a while, as when a vendor answers 429.

        A pause only ever gets longer, so several of 3 s at once last 3 s. Without `limit`, it
        pauses the domain's `pausable` limits. Returns false if the service gave no answer.
        """
        return bool(_result_of(partial(self._pause, attributes, seconds, limit)))

    def limit(
        self,
        attributes: Attributes | Callable[..., Attributes],
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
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
    results: queue.SimpleQueue[R | Exception] = queue.SimpleQueue()
    start(results.put)
    if isinstance(result := results.get(), Exception):
        raise result
    return result


def _decide(check: Decision | Check) -> Decision:
    while isinstance(check, Check):
        try:
            answer = check.session.transport.call("Check", check.request, parse_one)
        except Unavailable as error:
            return check.conclude(error)
        check = check.next_step(answer)
    return check
