"""Chooses an address for each call, and moves on to the next if it could not be sent."""

import itertools
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import monotonic
from typing import Any, Final

from ratekeeper._channels import Target
from ratekeeper._collector import LONGEST_PAUSE, collector_paused
from ratekeeper._courier import Courier
from ratekeeper._endpoint import Endpoint
from ratekeeper._failures import Unavailable, Unsent
from ratekeeper._lag import Lag

_NO_ADDRESS: Final = "no address answers"


class Transport:
    """Makes a client's calls. A call's timeout starts when it is sent to an address."""

    def __init__(self, target: Target) -> None:
        self._timeout = target.timeout
        self._endpoints = [Endpoint(address, target) for address in target.addresses]
        self._turns = itertools.count(os.getpid())
        self._lag = Lag()
        self._courier = Courier()

    @property
    def is_away(self) -> bool:
        return all([endpoint.is_away for endpoint in self._endpoints])  # noqa: C419 (faster)

    def _in_turn(self) -> list[Endpoint]:
        """Return the addresses to try, with the suspect ones last."""
        usable = [endpoint for endpoint in self._endpoints if not endpoint.is_away]
        if len(usable) < 2:
            return usable
        best = [endpoint for endpoint in usable if not endpoint.is_suspect] or usable
        first = next(self._turns) % len(best)
        return best[first:] + best[:first] + [each for each in usable if each not in best]

    def call[T](self, method: str, request: bytes, parse: Callable[[bytes], T]) -> T:
        """Make a call and wait for it. Raises Unavailable or ConfigurationError."""
        return self._call(method, request, parse, self._lag.allowance())

    def _call[T](self, method: str, request: bytes, parse: Callable[[bytes], T], lag: float) -> T:
        for endpoint in self._in_turn():
            send = partial(endpoint.channels.send, method, request, self._timeout, lag, True)
            try:
                return endpoint.read(send, parse, monotonic())
            except Unsent:
                continue
        raise Unavailable(_NO_ADDRESS)

    def start[T](
        self,
        method: str,
        request: bytes,
        parse: Callable[[bytes], T],
        done: Callable[[T | Exception], object],
    ) -> None:
        """Make a call without waiting. `done` gets the result or the error, in any thread."""
        lag = self._lag.allowance()
        # Beside busy threads, one more would wait long for the interpreter before it could send.
        if not lag and self._courier.take(partial(self._carry, method, request, parse, done)):
            return
        endpoints = iter(self._in_turn())

        def attempt() -> None:
            endpoint, began = next(endpoints, None), monotonic()
            if endpoint is None:
                done(Unavailable(_NO_ADDRESS))
                return
            try:
                call = endpoint.channels.send(method, request, self._timeout, lag, False)
            except (ValueError, RuntimeError) as error:  # It is closed, or Python is stopping.
                done(Unavailable(error))
            else:
                call.add_done_callback(partial(finish, endpoint, began))

        def finish(endpoint: Endpoint, began: float, call: Any) -> None:
            result: T | Exception
            try:
                result = endpoint.read(call.result, parse, began)
            except Unsent:
                return attempt()
            except Exception as error:
                result = error
            done(result)

        attempt()

    def _carry[T](
        self,
        method: str,
        request: bytes,
        parse: Callable[[bytes], T],
        done: Callable[[T | Exception], object],
    ) -> Callable[[], object]:
        """Make a call in the courier's thread, and return what passes its result on."""
        try:
            with collector_paused() if self._timeout <= LONGEST_PAUSE else nullcontext():
                return partial(done, self._call(method, request, parse, 0))
        except Exception as error:
            return partial(done, error)

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.close()
