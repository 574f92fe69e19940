"""An xDS control plane that sends whatever set of rules it is given."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.any_pb2 import Any as Resource

from ratekeeper.v1.xds_pb2 import DiscoveryRequest, DiscoveryResponse, RateLimitConfig
from ratekeeper_server.xds.documents import TYPE_URL
from ratekeeper_server.xds.stream import METHOD


class ControlPlane:
    """Serves one set to every stream, and records what its clients say."""

    def __init__(
        self, port: int, credentials: grpc.ServerCredentials | None = None, host: str = "127.0.0.1"
    ) -> None:
        self.requests: list[DiscoveryRequest] = []
        self.headers: dict[str, Any] = {}
        self._response: DiscoveryResponse | None = None
        self._streams: list[SimpleQueue[DiscoveryResponse | None]] = []
        _, service, method = METHOD.split("/")
        handler = grpc.stream_stream_rpc_method_handler(
            self._stream, DiscoveryRequest.FromString, DiscoveryResponse.SerializeToString
        )
        handlers = [grpc.method_handlers_generic_handler(service, {method: handler})]
        self._server = grpc.server(ThreadPoolExecutor(8), handlers=handlers)
        if credentials:
            self._server.add_secure_port(f"{host}:{port}", credentials)
        else:
            self._server.add_insecure_port(f"{host}:{port}")
        self._server.start()

    def publish(self, version: str, configs: Sequence[Mapping[str, Any] | Resource]) -> None:
        """Send a new set. Each of its resources is given as its fields, or as it is."""
        resources = [each if isinstance(each, Resource) else _packed(each) for each in configs]
        self._response = DiscoveryResponse(
            version_info=version, resources=resources, type_url=TYPE_URL, nonce=f"n{version}"
        )
        for stream in self._streams:
            stream.put(self._response)

    def _stream(
        self, requests: Iterator[DiscoveryRequest], context: grpc.ServicerContext
    ) -> Iterator[DiscoveryResponse]:
        self.headers = dict[str, Any](context.invocation_metadata())
        self.requests.append(next(requests))
        self._streams.append(responses := SimpleQueue[DiscoveryResponse | None]())
        context.add_callback(lambda: responses.put(None))
        threading.Thread(target=self._record, args=[requests], daemon=True).start()
        if self._response:
            yield self._response
        yield from iter(responses.get, None)

    def _record(self, requests: Iterator[DiscoveryRequest]) -> None:
        try:
            for request in requests:
                self.requests.append(request)
        except grpc.RpcError:
            return

    def close(self) -> None:
        self._server.stop(0).wait()


def _packed(fields: Mapping[str, Any]) -> Resource:
    config = json_format.ParseDict(dict(fields), RateLimitConfig())
    return Resource(type_url=TYPE_URL, value=config.SerializeToString())
