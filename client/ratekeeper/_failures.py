"""The ways in which a call can fail, and how to tell them apart."""

from typing import Any, Final

import grpc

from ratekeeper._types import ConfigurationError

_MISTAKES: Final = {
    grpc.StatusCode[name].value[0]
    for name in (
        "NOT_FOUND",
        "INVALID_ARGUMENT",
        "UNAUTHENTICATED",
        "PERMISSION_DENIED",
        "UNIMPLEMENTED",
    )
}
# How grpcio words the failure of a call that it never sent.
_UNSENT: Final = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "errors resolving",
)
_BAD_TLS: Final = "CERTIFICATE", "Hostname Verification", "WRONG_VERSION_NUMBER", "Handshake read"
# The service puts this trailer on its own errors, since grpcio uses the same codes for its own.
_ANSWERED: Final = "ratekeeper-answered"


class Unavailable(Exception):
    """The service gave no answer, though it may have got the call.

    Only `usage` raises this. A check gets the failure policy's decision instead.
    """


class Unsent(Unavailable):
    """The call never left this process, so it can safely go to another address."""


class Undecided(Unavailable):
    """The service is there, and has answered that it cannot decide this call."""


def answered_error(code: int, message: str) -> Exception:
    """Return the exception for an error that the service itself has sent."""
    return ConfigurationError(message) if code in _MISTAKES else Undecided(message)


def call_error(error: grpc.RpcError, has_ever_answered: bool) -> Exception:
    """Return the exception for an error that grpcio has raised."""
    code, details = error.code(), error.details() or ""
    number, message = code.value[0], f"{code.name}: {details}"
    trailers: Any = error.trailing_metadata() or ()  # The type stubs do not know them as pairs.
    if number in _MISTAKES or _ANSWERED in dict(trailers):
        return answered_error(number, message)
    # A certificate that goes bad later is an outage, but one that never worked is a mistake.
    if not has_ever_answered and any(words in details for words in _BAD_TLS):
        return ConfigurationError(details)
    if code is grpc.StatusCode.UNAVAILABLE and details.startswith(_UNSENT):
        return Unsent(message)
    return Unavailable(message)
