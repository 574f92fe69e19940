"""What the handlers of a gRPC method need of a call, so that they can serve JSON too."""

from collections.abc import Callable
from typing import Protocol

from ratekeeper_server.limiter import Origin
from ratekeeper_server.rpc.grpc_method import Status


class Call(Origin, Protocol):
    """One call, by gRPC or as JSON. `rpc.grpc.Call` describes the methods."""

    timeout: float

    def reply(self, message: bytes) -> bool: ...
    def fail(self, status: Status, message: str) -> None: ...
    def if_unheard(self, undo: Callable[[], object]) -> None: ...
