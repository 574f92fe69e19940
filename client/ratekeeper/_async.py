import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial, wraps
from math import inf
from time import monotonic
from typing import Any, ParamSpec, Self, TypeVar

from ratekeeper._base import BaseClient, Check, attributes_for, check_decorated, pause_before_retry
from ratekeeper._batcher import Batcher, abandon, from_thread
from ratekeeper._costs import Amount, Cost, no_cost
from ratekeeper._hold import Hold, owes_nothing
from ratekeeper._reads import Filtered
from ratekeeper._types import Attributes, Decision, Limits, Policy, Reason, Usage

P = ParamSpec("P")
R = TypeVar("R")


class AsyncClient(BaseClient):
    """Client for asyncio, in any number of loops. Checks that are made together share one call."""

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
        """See Client.check."""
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
        """See Client.hold."""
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
        """See Client.wait."""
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
        """See Client.settle."""
        return await _result_of(partial(self._settle, decision, cost))

    async def report(
        self,
        decision: Decision,
        status: int | None = None,
        costs: Mapping[str, Amount] | None = None,
    ) -> bool:
        """See Client.report."""
        return await _result_of(partial(self._report, decision, status, costs))

    async def usage(self, attributes: Attributes, *, limit: Limits | None = None) -> list[Usage]:
        """See Client.usage."""
        return await _result_of(partial(self._usage, attributes, limit))

    async def pause(
        self, attributes: Attributes, seconds: float, *, limit: Limits | None = None
    ) -> bool:
        """See Client.pause."""
        return await _result_of(partial(self._pause, attributes, seconds, limit))

    def limit(
        self,
        attributes: Attributes | Callable[..., Attributes],
        cost: Cost = 1,
        *,
        limit: Limits | None = None,
        on_failure: Policy | None = None,
    ) -> Callable[[Callable[P, Awaitable[R]]], Callable[P, Coroutine[Any, Any, R]]]:
        """See Client.limit."""

        def decorate(function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R]]:
            check_decorated(function, is_async=True)

            @wraps(function)
            async def limited(*args: P.args, **kwargs: P.kwargs) -> R:
                chosen = attributes_for(attributes, *args, **kwargs)
                async with self.hold(chosen, cost, limit=limit, on_failure=on_failure):
                    return await function(*args, **kwargs)

            return limited

        return decorate

    async def close(self) -> None:
        """See Client.close."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _started(start: Callable[[Callable[[R], object]], object]) -> asyncio.Future[R]:
    """Start a call, and return the future of what it passes to its callback."""
    future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
    start(partial(from_thread, future))
    return future


async def _result_of(start: Callable[[Callable[[R | Exception], object]], object]) -> R:
    if isinstance(result := await _started(start), Exception):
        raise result
    return result
