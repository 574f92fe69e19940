"""An OTLP receiver on loopback, by HTTP or gRPC, that keeps the spans it is sent."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.processes import free_port


@dataclass
class Span:
    """What the tests ask of a span. Its ids are in hexadecimal."""

    name: str
    trace: str
    id: str
    parent: str
    is_error: bool
    attributes: dict[str, Any]
    resource: dict[str, Any]


def _plain(attributes: Any) -> dict[str, Any]:
    return {each.key: value for each in attributes for _, value in each.value.ListFields()}


class Collector:
    """Keeps each export as it came, so that receiving costs a benchmark little."""

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.exports: list[bytes] = []
        self.answering = threading.Event()  # While this is clear, exports get no answer.
        self.answering.set()

    def receive(self, export: bytes, context: object = None) -> bytes:
        self.exports.append(export)
        self.answering.wait()
        return b""

    @property
    def spans(self) -> list[Span]:
        return [
            Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.status.code == span.status.STATUS_CODE_ERROR,
                _plain(span.attributes),
                _plain(source.resource.attributes),
            )
            for export in self.exports
            for source in ExportTraceServiceRequest.FromString(export).resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]


def _by_grpc(stack: ExitStack, receiver: Collector) -> None:
    methods: dict[str, Any] = {"Export": grpc.unary_unary_rpc_method_handler(receiver.receive)}
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handlers = [grpc.method_handlers_generic_handler(service, methods)]
    server = grpc.server(ThreadPoolExecutor(4), handlers=handlers)
    server.add_insecure_port(f"127.0.0.1:{receiver.port}")
    server.start()
    stack.callback(server.stop, 0)


def _by_http(stack: ExitStack, receiver: Collector) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            receiver.receive(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", receiver.port), Handler))
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    stack.callback(server.shutdown)


@contextmanager
def collector(protocol: str = "http") -> Iterator[Collector]:
    receiver = Collector()
    with ExitStack() as stack:
        (_by_grpc if protocol == "grpc" else _by_http)(stack, receiver)
        stack.callback(receiver.answering.set)
        yield receiver
