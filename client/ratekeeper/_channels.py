"""The grpcio channels to one address.

Both clients use grpcio's plain channel. Unlike the asyncio one, it is not tied to an event loop.
"""

import json
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import grpc

from ratekeeper._collector import collector_paused

_METHODS: Final = "Check", "CheckMany", "Renew", "Release", "Settle", "Report", "Usage", "Pause"
_OPTIONS: Final = [
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.service_config_disable_resolution", 1),  # DNS must not turn retries on.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit a backoff.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 3000),
    ("grpc.max_receive_message_length", 128 << 20),
]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """Turns on TLS for a client. Each field is the path of a PEM file."""

    ca: str | os.PathLike[str] | None = None
    """The authorities to trust. By default, grpcio's own roots are trusted."""
    cert: str | os.PathLike[str] | None = None
    """The client's certificate, for a service that asks for one. It needs `key`."""
    key: str | os.PathLike[str] | None = None
    """The certificate's private key, which must not be encrypted."""

    def _credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise ValueError("a client certificate needs both `cert` and `key`")
        ca, cert, key = (
            Path(p).read_bytes() if p else None for p in (self.ca, self.cert, self.key)
        )
        try:  # grpcio would take a bad file, and then fail every call.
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
    """Where a client's calls go, and on what terms."""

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


class Channels:
    """One channel that all threads share, and one for each thread while the process lags.

    grpcio fixes a call's deadline, and then waits for a lock of the channel, whose holder may
    itself be waiting for the interpreter. Beside busy threads that queue grows to seconds, so
    calls on a shared channel would expire before they were sent.
    """

    def __init__(self, address: str, target: Target) -> None:
        self._address, self._target = address, target
        self._shared = _Channel(address, target.credentials)
        self._spares: list[_Channel] = []
        self._is_closed = False

    def send(self, method: str, request: bytes, timeout: float, lag: float, blocks: bool) -> Any:
        """Make a call, with `lag` seconds added to its timeout.

        If it `blocks`, the result is the reply, and otherwise a future. Raises grpc.RpcError, or
        ValueError once the channels are closed.
        """
        channel = self._take_spare() if lag and not self._is_closed else self._shared
        call, metadata = channel.methods[method], self._target.metadata
        try:
            if blocks:
                return call(request, timeout=timeout + lag, metadata=metadata)
            with collector_paused():
                return call.future(request, timeout=timeout + lag, metadata=metadata)
        finally:
            if channel is not self._shared:
                self._spares.append(channel)

    def _take_spare(self) -> _Channel:
        try:
            return self._spares.pop()
        except IndexError:
            return _Channel(self._address, self._target.credentials)

    def close(self) -> None:
        """Close the channels. One that a thread is using closes when this object is freed."""
        self._is_closed = True
        for each in self._shared, *self._spares:
            each.channel.close()
