"""What a service gives the gRPC server for each of its methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Final

MAX_MESSAGE: Final = 1 << 20

type _Call = Any
"""A handler gets a `grpc.Call` or, for a request in JSON, a front end's stand-in for one."""


class Status(IntEnum):
    """The gRPC status codes that the service sends."""

    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


def _refuse_too_large(call: _Call) -> None:
    call.fail(Status.RESOURCE_EXHAUSTED, f"the message is larger than {MAX_MESSAGE} bytes")


@dataclass(frozen=True, slots=True)
class Method:
    """The handlers of one gRPC method.

    The first of its `steps` takes a message. Each later one takes the result of the step before it,
    and is left out if that is None. The messages that arrive together go through each step
    together, because a processor runs a short loop faster than a long one.
    """

    steps: Sequence[Callable[[_Call, Any], object]]
    streams_requests: bool = False  # If so, the call ends when the caller has no more to send.
    on_too_large: Callable[[_Call], object] = _refuse_too_large
    on_cancel: Callable[[_Call], object] | None = None
    is_public: bool = False  # If so, it needs no token.

    def handle(self, call: _Call, message: bytes) -> None:
        """Take one message through the steps."""
        work: object = message
        for step in self.steps:
            if (work := step(call, work)) is None:
                break
