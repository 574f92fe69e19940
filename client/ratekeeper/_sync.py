import queue  # gevent may patch its classes after our import, so they are looked up at each use.
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial, wraps
from math import inf
from typing import Self

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._callbacks import refuse_async
from ratekeeper._codec import parse_one
from ratekeeper._costs import Amount, Cost, no_cost
from ratekeeper._failures import Unavailable
from ratekeeper._hold import Hold, owes_nothing
from ratekeeper._lag import MAX_ALLOWANCE
from ratekeeper._reads import Filtered
from ratekeeper._types import Attributes, Decision, Limits, Policy, Reason, Usage


class Client(BaseClient):
    """Asks the Ratekeeper service for decisions, and blocks until each has come.

    Make one and share it: it connects on first use, and is safe across threads and forks. Use
    AsyncClient under asyncio, and ratekeeper.testing.FakeClient in tests.
    """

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
        """Decide one request, and charge it if it passes.

        A refusal is returned, as a Decision that is false. Use `wait` to retry until the request
        passes, and `hold` to take slots of concurrency limits, which this only looks at. A leaky
        bucket's delay is slept before the call returns.

        attributes: what is known of the request, such as {"user": "42"}. A list is a repeated
            attribute, and None a missing one.
        cost: a number, or numbers by name for the limits that have `counts`. 0 only looks.
        limit: one Limit or a list, used instead of the domain's rules, with a count for each set of
            attributes. All of a list are charged, or none.
        estimate: whether the cost is to be replaced later, by `settle`.
        max_delay: the most seconds to sleep for a leaky bucket. A later turn is refused. By default
            any delay is slept.
        on_failure: replaces the client's failure policy for this call.

        Raises ConfigurationError for an unknown domain, a bad limit or a bad token, and ValueError
        or TypeError for a bad cost or attribute. An outage raises nothing: the failure policy
        decides, and the decision is `degraded`.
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
        """Decide one request, and keep its slots of concurrency limits for a `with` block.

        The block gets the Decision. The slots are renewed while it runs, and released however it
        ends. Use `check` to get a refusal as a result, and `limit` to guard a whole function.

        estimate: whether to settle, as the block ends, with what `Decision.used_so_far` was last
            told.

        The other arguments and errors are those of `check`. Entering the block raises RateLimited
        if the request is refused.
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
        """Repeat `check` until the request passes, and return that decision.

        Use this for background work, and `check` when a user is waiting for the answer. A turn in a
        leaky bucket is given up if a pause has begun by the time that it comes.

        timeout: the most seconds to wait. By default there is no bound.

        The other arguments and errors are those of `check`. Raises RateLimited as soon as it is
        known that the request cannot pass within the timeout, or that no wait would help.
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
        """Replace an estimate by the true cost, and return whether this call did so.

        Only a decision's first settlement counts. If the service is away, this returns false and
        the settlement is sent later. Use `report` for a cost that the check did not name.

        decision: the result of a `check`, `wait` or `hold` that had estimate=True.
        cost: the whole true cost, as a number or numbers by name. The estimate stands for each name
            that is left out.

        Raises ValueError if an allowed decision had no estimate, or the cost is negative.
        """
        return bool(_result_of(partial(self._settle, decision, cost)))

    def report(
        self,
        decision: Decision,
        status: int | None = None,
        costs: Mapping[str, Amount] | None = None,
    ) -> bool:
        """Say how a request's response turned out, and return whether the service took that.

        Call this before answering the user, so that their next request meets the new count. The
        middleware does it for you. Only a decision's first report counts. No call is made for a
        refusal, or if no limit goes by the response.

        decision: the result of the request's check.
        status: the HTTP status, for the limits that have `count_on`, `refund_on` or `reset_on`.
        costs: amounts by name that the check did not name. Use `settle` to replace an estimate.

        Raises ValueError or TypeError for a bad status or cost.
        """
        return bool(_result_of(partial(self._report, decision, status, costs)))

    def usage(self, attributes: Attributes, *, limit: Limits | None = None) -> list[Usage]:
        """Return what a caller has used of each limit, and spend nothing.

        A `check` with a cost of 0 also only looks, but shows just the tightest limit.

        attributes: who the caller is. A limit is left out if they lack its `per`, or rule out its
            `when`.
        limit: the inline limits to show, instead of the domain's rules.

        Raises Unavailable if there is no answer, since no failure policy applies, and
        ConfigurationError as `check` does.
        """
        return _result_of(partial(self._usage, attributes, limit))

    def pause(self, attributes: Attributes, seconds: float, *, limit: Limits | None = None) -> bool:
        """Refuse these attributes in every process for a while, as when a vendor answers 429.

        Returns false if the service gave no answer. For HTTP calls, ratekeeper.httpx and
        ratekeeper.requests do the pausing for you.

        seconds: from 0 to 30 days. A pause only ever gets longer, so several of 3 s at once last 3
            s.
        limit: the inline limits to pause. By default, the domain's `pausable` limits are paused.

        Raises ValueError if `seconds` is out of range, and ConfigurationError as `check` does.
        """
        return bool(_result_of(partial(self._pause, attributes, seconds, limit)))

    def limit[**P, R](
        self,
        attributes: Attributes | Callable[..., Attributes],
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        on_failure: Policy | None = None,
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Return a decorator that runs each call of a function under `hold`.

        attributes: a mapping, or a function that makes one from the call's arguments. With an
            AsyncClient, that function may be `async def`.

        The other arguments are those of `check`. The decorated function raises RateLimited, and
        does not run, if the call is refused. Decorating raises TypeError for a generator, and for
        an `async def` function unless the client is an AsyncClient, which takes no other kind.
        """
        refuse_async(attributes, "a Client's `attributes`")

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


def _result_of[R](start: Callable[[Callable[[R | Exception], object]], object]) -> R:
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
