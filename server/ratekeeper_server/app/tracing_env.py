"""Reads whether and how to trace. The SDK reads the endpoint, TLS, headers and batching itself."""

from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from math import isnan
from typing import Final
from urllib.parse import urlsplit

from ratekeeper_server.app.variables import Variables
from ratekeeper_server.settings import TracingSettings

_SAMPLERS: Final = "always_on", "always_off", "traceidratio"
_PARENT_BASED: Final = "parentbased_"


def tracing_settings(environment: Mapping[str, str], envoy_env: bool) -> TracingSettings | None:
    """Return None if no traces are asked for. Raises ValueError."""
    env = Variables(environment)
    if env.text("OTEL_SDK_DISABLED").strip().lower() == "true":
        return None
    settings = _peers(env) if envoy_env and env.text("TRACING_ENABLED") else _usual(env)
    if settings and not all(map(_is_installed, ("opentelemetry.sdk", settings.package))):
        raise ValueError(
            'traces need the `tracing` extra: in a checkout, run pip install ".[server,tracing]". '
            "To start without traces, set OTEL_SDK_DISABLED=true"
        )
    if settings and settings.protocol == "http":
        _check_url(env)
    return settings


def _check_url(env: Variables) -> None:
    """Refuse an endpoint that is no URL. The SDK would start, and fail every HTTP export."""
    own = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    name, path = (own, "/v1/traces") if env.text(own) else ("OTEL_EXPORTER_OTLP_ENDPOINT", "")
    if not env.text(name):
        return
    with suppress(ValueError):
        url = urlsplit(env.text(name))
        if url.scheme in ("http", "https") and url.hostname:
            return
    raise ValueError(
        f"{name} must be a URL that starts with http:// or https://, such as "
        f"http://collector:4318{path}. Only the protocol `grpc` takes a bare HOST:PORT"
    )


def _usual(env: Variables) -> TracingSettings | None:
    asking = "TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT"
    is_asked = any(env.text(f"OTEL_{name}") for name in asking)
    if not is_asked or env.choice("OTEL_TRACES_EXPORTER", "otlp", "none") == "none":
        return None
    own = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
    protocol = env.choice(
        own if env.text(own) else "OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf", "grpc"
    )
    sampler = env.choice(
        "OTEL_TRACES_SAMPLER", *(_PARENT_BASED + each for each in _SAMPLERS), *_SAMPLERS
    )
    has_ratio = sampler.endswith("ratio")
    return TracingSettings(
        protocol=protocol.partition("/")[0],
        ratio=_ratio(env, "OTEL_TRACES_SAMPLER_ARG") if has_ratio else float(sampler[-2:] == "on"),
        follows_parent=sampler.startswith(_PARENT_BASED),
    )


def _peers(env: Variables) -> TracingSettings | None:
    """Read envoyproxy/ratelimit's variables, with its defaults."""
    if not env.flag("TRACING_ENABLED"):
        return None
    resource = {
        "service.name": env.text("TRACING_SERVICE_NAME", "RateLimit"),
        "service.namespace": env.text("TRACING_SERVICE_NAMESPACE"),
        "service.instance.id": env.text("TRACING_SERVICE_INSTANCE_ID"),
    }
    return TracingSettings(
        protocol=env.choice("TRACING_EXPORTER_PROTOCOL", "http", "grpc"),
        ratio=_ratio(env, "TRACING_SAMPLING_RATE"),
        follows_parent=True,
        resource=tuple((name, value) for name, value in resource.items() if value),
    )


def _ratio(env: Variables, name: str) -> float:
    """Read a ratio. As in envoyproxy/ratelimit, one beyond 0 or 1 counts as that end."""
    with suppress(ValueError):
        if not isnan(ratio := float(env.text(name, "1"))):
            return min(max(ratio, 0), 1)
    raise ValueError(f"{name} must be a number from 0 to 1")


def _is_installed(module: str) -> bool:
    """Look for a module without importing it, since grpcio must not start before a fork."""
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
