"""Passes the application's trace on to the service, without depending on OpenTelemetry."""

import sys
from typing import Final

from ratekeeper.shared.wire import field
from ratekeeper.v1.limiter_pb2 import CheckRequest

_FIELD: Final = CheckRequest.TRACEPARENT_FIELD_NUMBER


def encode_parent() -> bytes:
    """Return the current span as a check's field, or nothing if there is none.

    A header would not do, because the checks of one call belong to different traces.
    """
    # An application that has not imported the API has no spans. Another thread may be importing it.
    api = sys.modules.get("opentelemetry.trace")
    if api is None or not hasattr(api, "get_current_span"):
        return b""
    span = api.get_current_span().get_span_context()
    if not span.is_valid:
        return b""
    return field(_FIELD, b"00-%032x-%016x-%02x" % (span.trace_id, span.span_id, span.trace_flags))
