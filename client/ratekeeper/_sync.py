import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from math import inf
from queue import Empty, SimpleQueue
from typing import ParamSpec, Self, TypeVar

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._codec import parse_one
from ratekeeper._failures import Unavailable
from ratekeeper._lag import MAX_ALLOWANCE
from ratekeeper._types import Attributes, Decision, Limit, Policy, RateLimited

P = ParamSpec("P")
R = TypeVar("R")


class Client(BaseClient):
    """Make one and share it: it is safe across threads and forks, and connects on first use."""

    def check(
        self,
        attributes: Attributes,
        cost: int = 1,
        *,
        limit: Limit | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> Decision:
        """Decide one request, and charge it if it passes. Concurrency limits are only looked at.

        cost: 0 looks without spending.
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
        cost: int = 1,
        *,
        limit: Limit | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> Iterator[Decision]:
        """As `check`, and keep slots of concurrency limits for the block. Raises RateLimited."""
        decision = _decide(
            self._prepare(attributes, cost, limit, on_failure, True, estimate, max_delay)
        )
        if not decision.allowed:
            raise RateLimited(decision)
        lease = self._connected().errands.keep(*decision._lease) if decision._lease else None
        try:
            if decision.delay:
                time.sleep(decision.delay)
            yield decision
        except GeneratorExit:
            if lease:
                lease.abandon()
                lease = None
            raise
        finally:
            if lease:
                # Waited for, so that the caller's next request finds the slot free.
                released: SimpleQueue[object] = SimpleQueue()
                lease.release(released.put)
                with suppress(Empty):
                    released.get(timeout=self._target.timeout + MAX_ALLOWANCE + 1)

    def wait(
        self,
        attributes: Attributes,
        cost: int = 1,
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

    def settle(self, decision: Decision, cost: int) -> bool:
        """Replace an estimate by the true cost. Returns whether this call did so."""
        results: SimpleQueue[bool | Exception] = SimpleQueue()
        self._settle(decision, cost, results.put)
        if isinstance(result := results.get(), Exception):
            raise result
        return result

    def limit(
        self,
        attributes: Attributes | Callable[..., Attributes],
        cost: int = 1,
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


def _decide(check: Decision | Check) -> Decision:
    if isinstance(check, Decision):
        return check
    try:
        return check.conclude(check.session.transport.call("Check", check.request, parse_one))
    except Unavailable as error:
        return check.conclude(error)
