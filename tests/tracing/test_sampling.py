import sys
from random import Random

import pytest
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ratekeeper_server.app.tracing_env import tracing_settings
from ratekeeper_server.tracing.sampling import Sampler, read_parent
from tests.tracing.spans import parent

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
PEERS = {"TRACING_ENABLED": "true"}


def extracted(header):
    return TraceContextTextMapPropagator().extract({"traceparent": header})


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
@pytest.mark.parametrize("follows_parent", [True, False])
def test_a_check_with_a_parent_is_sampled_as_the_sdk_would(ratio, follows_parent):
    ours, theirs, random = Sampler(ratio, follows_parent), TraceIdRatioBased(ratio), Random(0)
    theirs = ParentBased(theirs) if follows_parent else theirs
    for _ in range(500):
        trace_id = random.getrandbits(128)
        header = f"00-{trace_id:032x}-{1:016x}-{random.randrange(6):02x}"
        due = theirs.should_sample(extracted(header), trace_id, "").decision.is_sampled()
        assert ours.takes(header.encode()) == due


@pytest.mark.parametrize(
    "header",
    [
        *(parent(7), parent(0), parent(7) + "-x", parent(7)[:-1], parent(171).upper(), "-01"),
        *("ff" + parent(7)[2:], "01" + parent(7)[2:] + "-x", "01" + parent(7)[2:] + "x"),
    ],
)
def test_a_malformed_header_counts_as_none(header):
    is_valid = get_current_span(extracted(header)).get_span_context().is_valid
    assert bool(read_parent(header.encode())) == Sampler(0, True).takes(header.encode()) == is_valid


def test_the_ratio_applies_to_checks_without_a_parent():
    sampler = Sampler(0.1, True)
    assert 1600 < sum(sampler.takes(b"") for _ in range(20_000)) < 2400


@pytest.mark.parametrize(
    ("variables", "envoy_env", "due"),
    [
        ({"OTEL_SERVICE_NAME": "a"}, False, None),
        (ENDPOINT, False, ("http", 1, True)),
        (ENDPOINT, True, ("http", 1, True)),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, False, None),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, False, None),
        (ENDPOINT | {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}, False, ("http", 0, True)),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc"}, False, ("grpc", 1, True)),
        (
            ENDPOINT | {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": ".5"},
            False,
            ("http", 0.5, False),
        ),
        (ENDPOINT | {"TRACING_ENABLED": "false"}, True, None),
        (PEERS, False, None),
        (PEERS | {"TRACING_SAMPLING_RATE": "0.01"}, True, ("http", 0.01, True)),
    ],
)
def test_variables(variables, envoy_env, due):
    found = tracing_settings(variables, envoy_env)
    assert (found and (found.protocol, found.ratio, found.follows_parent)) == due


@pytest.mark.parametrize(
    ("others", "name", "value"),
    [
        (ENDPOINT, "OTEL_TRACES_EXPORTER", "zipkin"),
        (ENDPOINT, "OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        (ENDPOINT, "OTEL_TRACES_SAMPLER", "xray"),
        ({}, "OTEL_EXPORTER_OTLP_ENDPOINT", "localhost:4318"),
        ({}, "OTEL_EXPORTER_OTLP_ENDPOINT", "grpc://localhost:4317"),
        ({}, "OTEL_EXPORTER_OTLP_ENDPOINT", "http://[::1"),
        (ENDPOINT, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "127.0.0.1:4318/v1/traces"),
        (PEERS, "OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:4318"),
        (PEERS, "TRACING_SAMPLING_RATE", "nan"),
        (PEERS, "TRACING_SAMPLING_RATE", "1%"),
    ],
)
def test_a_bad_variable_is_named(others, name, value):
    with pytest.raises(ValueError, match=name):
        tracing_settings(others | {name: value}, True)


@pytest.mark.parametrize(
    "other",
    [
        {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"},
        {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "HTTPS://localhost/v1/traces"},
    ],
)
def test_an_endpoint_needs_no_scheme_for_grpc_or_if_another_replaces_it(other):
    assert tracing_settings({"OTEL_EXPORTER_OTLP_ENDPOINT": "localhost:4317"} | other, False)


def test_asking_for_traces_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk", None)
    with pytest.raises(ValueError, match="the `tracing` extra"):
        tracing_settings(ENDPOINT, False)
