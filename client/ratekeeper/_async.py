import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial, wraps
from math import inf
from time import monotonic
from typing import Any, Self

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._batcher import Batcher, abandon, from_thread
from ratekeeper._callbacks import Given, resolved
from ratekeeper._costs import Amount, Cost, no_cost
from ratekeeper._hold import Hold, owes_nothing
from ratekeeper._reads import Filtered
from ratekeeper._types import Attributes, Decision, Limits, Policy, Reason, Usage


class AsyncClient(BaseClient):
    """Asks the Ratekeeper service for decisions, under asyncio.

    Make one and share it: it connects on first use, and works in any number of event loops. Checks
    that are made together share calls. Use Client in blocking code, and
    ratekeeper.testing.FakeAsyncClient in tests.
    """

    @cached_property
    def _batcher(self) -> Batcher:
        return Batcher(self._target.timeout)

    async def check(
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
        check = self._prepare(attributes, cost, limit, on_failure, False, estimate, max_delay)
        if isinstance(check, Decision):
            return check
        decision = check.conclude(await self._batcher.add(check))
        if decision.delay:
            await asyncio.sleep(decision.delay)
        return decision

    async def _acquire(self, check: Decision | Check) -> Decision:
        while isinstance(check, Check):
            sent, answer = check, self._batcher.add(check)
            try:
                check = sent.next_step(await answer)
            except asyncio.CancelledError:
                if not answer.cancelled():  # It came in the same turn.
                    abandon(sent, answer.result())
                raise
        return check

    def hold(
        self,
        attributes: Attributes,
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        estimate: bool = False,
        max_delay: float | None = None,
        on_failure: Policy | None = None,
    ) -> AbstractAsyncContextManager[Decision]:
        """Decide one request, and keep its slots of concurrency limits for an `async with` block.

        The block gets the Decision. The slots are renewed while it runs, and released however it
        ends. Use `check` to get a refusal as a result, and `limit` to guard a whole function.

        estimate: whether to settle, as the block ends, with what `Decision.used_so_far` was last
            told.

        The other arguments and errors are those of `check`. Entering the block raises RateLimited
        if the request is refused.
        """
        return self._hold(attributes, cost, limit, on_failure, estimate, max_delay)

    @asynccontextmanager
    async def _hold(
        self,
        attributes: Attributes | Filtered,
        cost: Cost,
        limit: Limits | None,
        on_failure: Policy | None,
        estimate: bool,
        max_delay: float | None,
        more: bytes = b"",
    ) -> AsyncIterator[Decision]:
        """As `hold`, with what the framework adapters add. `_prepare` describes that."""
        check = self._prepare(attributes, cost, limit, on_failure, True, estimate, max_delay, more)
        decision = await self._acquire(check)
        if owes_nothing(decision):
            yield decision
            return
        hold = Hold(check, decision)
        try:
            if decision.delay:
                await asyncio.sleep(decision.delay)
            yield hold.begin()
        except GeneratorExit:
            hold.abandon()
            raise
        finally:
            # The calls go on in a thread, so a cancellation stops only our waiting for them.
            for result in [_started(start) for start in hold.end()]:
                await result

    async def wait(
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
        give_up_at = inf if timeout is None else monotonic() + timeout
        while True:
            left = give_up_at - monotonic()
            decision = await self.check(
                attributes,
                cost,
                limit=limit,
                estimate=estimate,
                max_delay=left,
                on_failure=on_failure,
            )
            if decision.delay:
                look = await self.check(attributes, 0, limit=limit)
                if look.reason is Reason.BANNED:
                    if estimate:
                        await self.settle(decision, no_cost(cost))
                    decision = look
            if decision:
                return decision
            await asyncio.sleep(pause_before_retry(decision, give_up_at))

    async def settle(self, decision: Decision, cost: Cost) -> bool:
        """Replace an estimate by the true cost, and return whether this call did so.

        Only a decision's first settlement counts. If the service is away, this returns false and
        the settlement is sent later. Use `report` for a cost that the check did not name.

        decision: the result of a `check`, `wait` or `hold` that had estimate=True.
        cost: the whole true cost, as a number or numbers by name. The estimate stands for each name
            that is left out.

        Raises ValueError if an allowed decision had no estimate, or the cost is negative.
        """
        return await _result_of(partial(self._settle, decision, cost))

    async def report(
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
        return await _result_of(partial(self._report, decision, status, costs))

    async def usage(self, attributes: Attributes, *, limit: Limits | None = None) -> list[Usage]:
        """Return what a caller has used of each limit, and spend nothing.

        A `check` with a cost of 0 also only looks, but shows just the tightest limit.

        attributes: who the caller is. A limit is left out if they lack its `per`, or rule out its
            `when`.
        limit: the inline limits to show, instead of the domain's rules.

        Raises Unavailable if there is no answer, since no failure policy applies, and
        ConfigurationError as `check` does.
        """
        return await _result_of(partial(self._usage, attributes, limit))

    async def pause(
        self, attributes: Attributes, seconds: float, *, limit: Limits | None = None
    ) -> bool:
        """Refuse these attributes in every process for a while, as when a vendor answers 429.

        Returns false if the service gave no answer. For HTTP calls, ratekeeper.httpx and
        ratekeeper.requests do the pausing for you.

        seconds: from 0 to 30 days. A pause only ever gets longer, so several of 3 s at once last 3
            s.
        limit: the inline limits to pause. By default, the domain's `pausable` limits are paused.

        Raises ValueError if `seconds` is out of range, and ConfigurationError as `check` does.
        """
        return await _result_of(partial(self._pause, attributes, seconds, limit))

    def limit[**P, R](
        self,
        attributes: Attributes | Callable[..., Given],
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        on_failure: Policy | None = None,
    ) -> Callable[[Callable[P, Awaitable[R]]], Callable[P, Coroutine[Any, Any, R]]]:
        """Return a decorator that runs each call of a function under `hold`.

        attributes: a mapping, or a function that makes one from the call's arguments. With an
            AsyncClient, that function may be `async def`.

        The other arguments are those of `check`. The decorated function raises RateLimited, and
        does not run, if the call is refused. Decorating raises TypeError for a generator, and for
        an `async def` function unless the client is an AsyncClient, which takes no other kind.
        """

        def decorate(function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
            check_decorated(function, is_async=True)

            @wraps(function)
            async def limited(*args: P.args, **kwargs: P.kwargs) -> R:
                chosen = await resolved(attributes_for(attributes, *args, **kwargs))
                async with self.hold(chosen, cost, limit=limit, on_failure=on_failure):
                    return await function(*args, **kwargs)

            return limited

        return decorate

    async def close(self) -> None:
        """Drop the connections. A later call would open new ones."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _started[R](start: Callable[[Callable[[R], object]], object]) -> asyncio.Future[R]:
    """Start a call, and return the future of what it passes to its callback."""
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
    start(partial(from_thread, future))
    return future


async def _result_of[R](start: Callable[[Callable[[R | Exception], object]], object]) -> R:
    if isinstance(result := await _started(start), Exception):
        raise result
    return result
