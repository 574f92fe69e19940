"""gRPC calls to one or more addresses, each behind its own breaker.

Both clients use grpcio's plain channel. Unlike the asyncio one, it is not tied to an event loop.
"""

import itertools
import json
import logging
import os
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Final, TypeVar

import grpc

from ratekeeper._types import ConfigurationError
from ratekeeper.v1 import limiter_pb2 as pb

log = logging.getLogger("ratekeeper")

T = TypeVar("T")

FAILURES_TO_OPEN: Final = 3  # in a row; one slow call is no outage
QUIET_FOR: Final = 10.0  # a failure this soon after another is the same outage, and is not logged
PROBE_PAUSE: Final = 0.25

_METHODS: Final = "Check", "CheckMany", "Renew", "Release", "Settle"
_OPTIONS: Final = [
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.service_config_disable_resolution", 1),  # DNS must not turn retries on
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits an old one's backoff
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.max_receive_message_length", 128 << 20),
]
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
# It spends nothing, but it has to reach Redis.
_PROBE: Final = pb.CheckRequest(
    limit=pb.InlineLimit(name="probe", rate="1/s"), cost=0
).SerializeToString()


class Unavailable(Exception):
    """The service gave no answer."""

    was_sent = True


def problem(code: int, message: str) -> Exception:
    return ConfigurationError(message) if code in _MISTAKES else Unavailable(message)


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Paths of PEM files. Without `ca`, grpcio's own roots are trusted."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def _credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client certificate needs both `cert` and `key`")
        ca, cert, key = (
            Path(p).read_bytes() if p else None for p in (self.ca, self.cert, self.key)
        )
        try:  # grpcio would take a bad file, and then fail every call
            trial = ssl.create_default_context(cafile=self.ca)
            if self.cert:
                trial.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            raise ValueError(
                f"the TLS files must be PEM, and the key unencrypted: {error}"
            ) from None
        return grpc.ssl_channel_credentials(ca, key, cert)


@dataclass(frozen=True)
class Target:
    addresses: Sequence[str]
    timeout: float
    credentials: grpc.ChannelCredentials | None
    metadata: tuple[tuple[str, str], ...]


class _Channel:
    def __init__(self, address: str, credentials: grpc.ChannelCredentials | None) -> None:
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address, _OPTIONS)
        self.methods: dict[str, Any] = {
            name: self.channel.unary_unary(f"/ratekeeper.v1.Limiter/{name}") for name in _METHODS
        }


class _Endpoint:
    def __init__(self, address: str, target: Target) -> None:
        self.address = address
        self.target = target
        self.channel = _Channel(address, target.credentials)
        self.is_away = False  # the breaker is open
        self.is_closed = False
        self._has_answered = False
        self._failures = 0
        self._failed_at = -inf
        self._lock = threading.Lock()

    def read(self, get: Callable[[], bytes], parse: Callable[[bytes], T]) -> T:
        """A call's result. Raises Unavailable or ConfigurationError."""
        try:
            try:
                result = parse(get())
            except grpc.RpcError as error:
                raise self._explain(error) from None
            except ValueError as error:  # the channel has been closed
                raise Unavailable(error) from None
        except Unavailable as error:
            self._failed(error)
            raise
        self._failures, self._has_answered = 0, True
        return result

    def _explain(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), error.details() or ""
        # A certificate that goes bad later is an outage, but one that never worked is a mistake.
        if not self._has_answered and any(words in details for words in _BAD_TLS):
            return ConfigurationError(details)
        found = problem(code.value[0], f"{code.name}: {details}")
        if isinstance(found, Unavailable):
            found.was_sent = not (
                code is grpc.StatusCode.UNAVAILABLE and details.startswith(_UNSENT)
            )
        return found

    def _failed(self, error: Unavailable) -> None:
        with self._lock:
            self._failures += 1
            # By time, since answers that need no Redis still come during its outage.
            if time.monotonic() > self._failed_at + QUIET_FOR:
                log.warning("Ratekeeper at %s gives no answer: %r", self.address, str(error))
            self._failed_at = time.monotonic()
            if self._failures >= FAILURES_TO_OPEN and not self.is_away:
                self.is_away = True
                args = [weakref.ref(self)]
                threading.Thread(
                    target=_probe, args=args, name="ratekeeper-probe", daemon=True
                ).start()

    def try_to_return(self) -> bool:
        # A new channel, since the old one may be stuck connecting, or have stale addresses.
        fresh = _Channel(self.address, self.target.credentials)
        timeout = max(self.target.timeout, 1)
        try:
            reply = fresh.methods["Check"](_PROBE, timeout=timeout, metadata=self.target.metadata)
            is_back: bool = reply.startswith(b"\x08\x01")  # allowed
        except grpc.RpcError as error:
            is_back = isinstance(self._explain(error), ConfigurationError)  # let callers hear it
        if is_back:
            log.info("Ratekeeper at %s answers again", self.address)
            self.channel, self.is_away = fresh, False
        else:
            fresh.channel.close()
        return is_back


def _probe(reference: weakref.ref[_Endpoint]) -> None:
    """In a thread, so that no caller ever waits to find out whether the service is back."""
    while (endpoint := reference()) and not endpoint.is_closed and not endpoint.try_to_return():
        del endpoint
        time.sleep(PROBE_PAUSE)


class Transport:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._endpoints = [_Endpoint(address, target) for address in target.addresses]
        self._turns = itertools.count(os.getpid())

    @property
    def is_away(self) -> bool:
        return all([endpoint.is_away for endpoint in self._endpoints])  # noqa: C419 (faster)

    def _in_turn(self) -> list[_Endpoint]:
        usable = [endpoint for endpoint in self._endpoints if not endpoint.is_away]
        first = next(self._turns) % len(usable) if len(usable) > 1 else 0
        return usable[first:] + usable[:first]

    def call(self, method: str, request: bytes, parse: Callable[[bytes], T]) -> T:
        """Raises Unavailable or ConfigurationError. Only an unsent call goes to another address."""
        timeout = self._target.timeout
        give_up_at = time.monotonic() + timeout
        for endpoint in self._in_turn():
            send = endpoint.channel.methods[method]
            try:
                return endpoint.read(
                    partial(send, request, timeout=timeout, metadata=self._target.metadata), parse
                )
            except Unavailable as error:
                timeout = give_up_at - time.monotonic()
                if error.was_sent or timeout <= 0:
                    raise
        raise Unavailable("no address answers")

    def start(
        self,
        method: str,
        request: bytes,
        parse: Callable[[bytes], T],
        done: Callable[[T | Exception], object],
    ) -> None:
        """As `call`, without blocking. `done` gets the result or the error, in any thread."""
        endpoints = iter(self._in_turn())
        give_up_at = time.monotonic() + self._target.timeout

        def attempt() -> None:
            endpoint, timeout = next(endpoints, None), give_up_at - time.monotonic()
            if endpoint is None or timeout <= 0:
                done(Unavailable("no address answers"))
                return
            try:
                call = endpoint.channel.methods[method].future(
                    request, timeout=timeout, metadata=self._target.metadata
                )
            except (ValueError, RuntimeError) as error:  # closed, or the interpreter is stopping
                done(Unavailable(error))
            else:
                call.add_done_callback(partial(finish, endpoint))

        def finish(endpoint: _Endpoint, call: Any) -> None:
            result: T | Exception
            try:
                result = endpoint.read(call.result, parse)
            except Exception as error:
                if isinstance(error, Unavailable) and not error.was_sent:
                    return attempt()
                result = error
            done(result)

        attempt()

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.is_closed = True
            endpoint.channel.channel.close()
