"""Follows a control plane's aggregated stream, in its state-of-the-world form."""

import logging
import random
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Final, NoReturn

import grpc

from ratekeeper.v1.xds_pb2 import DiscoveryRequest, DiscoveryResponse
from ratekeeper_server.rules.files.sources import Sources
from ratekeeper_server.settings import XdsSettings
from ratekeeper_server.text import printable, quoted
from ratekeeper_server.xds.documents import TYPE_URL, Rejected, install
from ratekeeper_server.xds.status import Status

log = logging.getLogger(__name__)

METHOD: Final = "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources"
_INVALID_ARGUMENT: Final = 3
_PATIENCE_SECONDS: Final = 3.0
_REPEAT_PAUSE: Final = 1.0  # go-control-plane answers a NACK at once with the same set.


class Stream:
    """Installs each good set of rules, and tells the control plane why any other is bad."""

    def __init__(
        self, settings: XdsSettings, sources: Sources, on_change: Callable[[Status, bool], None]
    ) -> None:
        """`on_change` gets each new status, and whether there are new rules."""
        self._settings, self._sources, self._on_change = settings, sources, on_change
        self._status = Status(settings.address)
        self._pause = settings.first_pause

    def follow(self) -> NoReturn:
        threading.Timer(_PATIENCE_SECONDS, self._warn_if_no_rules).start()
        while True:
            try:
                with self._channel() as channel:
                    self._receive(channel)
                cause = "it ended the stream"
            except grpc.RpcError as error:
                cause = f"{error.code().name}: {error.details()}"
            except OSError as error:
                cause = str(error)
            if not self._status.outage:
                effect = "its last rules stay" if self._status.has_rules else "there are no rules"
                message = "the control plane at %s is away, so %s: %s"
                log.warning(message, self._settings.address, effect, printable(cause))
            self._update(outage=cause[:500])
            time.sleep(self._pause * random.uniform(0.5, 1))
            self._pause = min(2 * self._pause, self._settings.longest_pause)

    def _warn_if_no_rules(self) -> None:
        """Name the node, since a control plane stays silent for one that it does not know."""
        if not self._status.has_rules:
            node = quoted(self._settings.node_id)
            log.warning("the control plane has sent no rules yet for the node %s", node)

    def _channel(self) -> grpc.Channel:
        """Connect anew, with the certificates as they are now. Raises OSError."""
        settings = self._settings
        options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", settings.max_message),
            ("grpc.use_local_subchannel_pool", 1),  # Otherwise it inherits the last one's backoff.
            ("grpc.enable_http_proxy", 0),
            # A Go server drops a client that pings more often than every five minutes.
            ("grpc.keepalive_time_ms", 330_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        if not settings.has_tls:
            return grpc.insecure_channel(settings.address, options)
        if settings.server_name:
            options.append(("grpc.ssl_target_name_override", settings.server_name))
        paths = settings.ca, settings.key, settings.cert
        pems = [path.read_bytes() if path else None for path in paths]
        return grpc.secure_channel(settings.address, grpc.ssl_channel_credentials(*pems), options)

    def _receive(self, channel: grpc.Channel) -> None:
        call = channel.stream_stream(
            METHOD, DiscoveryRequest.SerializeToString, DiscoveryResponse.FromString
        )
        requests = SimpleQueue[DiscoveryRequest | None]()
        # This names no version, since a restarted control plane may use ours for other rules.
        requests.put(self._request("", ""))
        try:
            for response in call(iter(requests.get, None), metadata=self._settings.headers):
                if self._status.outage:
                    log.warning("the control plane at %s is available", self._settings.address)
                self._pause = self._settings.first_pause
                requests.put(self._answer(response))
        finally:
            requests.put(None)

    def _answer(self, response: DiscoveryResponse) -> DiscoveryRequest:
        try:
            install(response.resources, self._sources)
        except (Rejected, OSError) as error:
            rejection = printable(f"version {response.version_info[:100]}: {error}")[:2000]
            if rejection == self._status.rejection:
                time.sleep(_REPEAT_PAUSE)
            else:
                log.error("the control plane's new rules are bad, so the last stay: %s", rejection)
            self._update(outage="", rejection=rejection)
            nack = self._request(self._status.version, response.nonce)
            nack.error_detail.code, nack.error_detail.message = _INVALID_ARGUMENT, str(error)
            return nack
        self._update(True, outage="", rejection="", has_rules=True, version=response.version_info)
        return self._request(response.version_info, response.nonce)

    def _request(self, version: str, nonce: str) -> DiscoveryRequest:
        request = DiscoveryRequest(version_info=version, response_nonce=nonce, type_url=TYPE_URL)
        request.node.id = self._settings.node_id
        request.node.metadata.update(dict(self._settings.node_metadata))
        return request

    def _update(self, has_new_rules: bool = False, /, **fields: Any) -> None:
        self._status = self._status._replace(**fields)
        self._on_change(self._status, has_new_rules)
