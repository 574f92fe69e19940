"""Makes spans of finished checks, and has the OpenTelemetry SDK send them by OTLP.

Import this only in a worker, since neither grpcio nor the SDK's thread may start before a fork.
"""

import asyncio
import logging
import threading
from importlib import import_module
from typing import Final

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from ratekeeper_server.settings import TracingSettings
from ratekeeper_server.tracing.checks import Record
from ratekeeper_server.tracing.sampling import read_parent

log = logging.getLogger(__name__)

FLUSH_SECONDS: Final = 3
# Spans cost far less in a run, while the SDK's code is in the processor's cache. A longer run
# would hold up decisions.
_RUN: Final = 64
_RUN_SECONDS: Final = 1  # A record waits no longer than this for its run to fill.

_IDS: Final = RandomIdGenerator()
_SCOPE: Final = InstrumentationScope("ratekeeper")
_SAMPLED: Final = TraceFlags(TraceFlags.SAMPLED)
_FAILED: Final = Status(StatusCode.ERROR)
_UNSET: Final = Status()


class _OnlyResource(Resource):
    """A worker's one resource. The encoder hashes it for each span, which the SDK does by JSON."""

    def __hash__(self) -> int:
        return 0


class Exporter:
    """Sends one worker's spans. The SDK's queue is bounded, and its own thread does the waiting."""

    def __init__(self, settings: TracingSettings) -> None:
        """Raises ValueError or OSError if the SDK cannot use one of its variables."""
        resource = Resource.create(dict(settings.resource))
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "ratekeeper"}))
        self._resource = _OnlyResource(resource.attributes, resource.schema_url)
        sender = import_module(f"{settings.package}.trace_exporter").OTLPSpanExporter()
        self._processor = BatchSpanProcessor(sender)
        self._waiting: list[Record] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, record: Record) -> None:
        waiting = self._waiting
        waiting.append(record)
        if len(waiting) == 1:
            self._timer = asyncio.get_running_loop().call_later(_RUN_SECONDS, self._make_spans)
        elif len(waiting) == _RUN:  # The replies that are under way go first.
            asyncio.get_running_loop().call_soon(self._make_spans)

    def _make_spans(self) -> None:
        if self._timer:
            self._timer.cancel()
        records, self._waiting = self._waiting, []
        for record in records:
            self._processor.on_end(self._span_of(record))

    def _span_of(self, record: Record) -> ReadableSpan:
        """Make a finished span at once. A `Tracer` would take six times as long to get there."""
        caller = None
        if parent := read_parent(record.traceparent):
            caller = SpanContext(int(parent["trace"], 16), int(parent["span"], 16), is_remote=True)
        trace_id = caller.trace_id if caller else _IDS.generate_trace_id()
        return ReadableSpan(
            "ratekeeper.check",
            SpanContext(trace_id, _IDS.generate_span_id(), is_remote=False, trace_flags=_SAMPLED),
            caller,
            self._resource,
            record.attributes(),
            kind=SpanKind.SERVER,
            status=_FAILED if isinstance(record.result, str) else _UNSET,
            start_time=record.began_ns,
            end_time=record.ended_ns,
            instrumentation_scope=_SCOPE,
        )

    def close(self) -> None:
        """Send what is left, from a thread, since the SDK waits 30 s for a silent collector."""
        self._make_spans()
        flushing = threading.Thread(target=self._processor.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)
        if flushing.is_alive():
            log.warning("the collector did not take the last spans in %d s", FLUSH_SECONDS)
