import asyncio
import subprocess
import sys

import grpc
import httpx
import pytest
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, use_span

from bench.load import Connection, Run
from harness.collector import collector
from harness.gateways import gateway
from harness.processes import free_port, wait_until
from ratekeeper import AsyncClient, Client, Limit, asgi, wsgi
from ratekeeper.v1 import limiter_pb2 as pb
from tests import calls
from tests.tracing.spans import RULES, after_stop, by_parent, parent, sending_to

SECRET = "kim-secret"
ENVOY_TRACER = """stat_prefix: shop
                tracing:
                  provider:
                    name: envoy.tracers.opentelemetry
                    typed_config:
                      "@type": type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig
                      service_name: envoy
                      grpc_service: {envoy_grpc: {cluster_name: collector}}"""
ENVOY_CLUSTER = """
    - name: collector
      http2_protocol_options: {}
      load_assignment:
        cluster_name: collector
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 4317}}}
layered_runtime:
  layers: [{name: flush, static_layer: {tracing.opentelemetry.min_flush_spans: 1}}]
"""


def ask(service, metadata, user=SECRET, **options):
    request = calls.request(f"user={user}", domain="shop")
    return calls.method(service)(request, metadata=metadata, **options)


def in_span(number, flags=1):
    return use_span(NonRecordingSpan(SpanContext(number, number, False, TraceFlags(flags))))


def test_every_interface_gives_a_span_under_its_caller_and_none_of_its_values(serve, receiver):
    service = serve(RULES, env=sending_to(receiver))
    ask(service, [("traceparent", parent(1))])
    ask(service, [("traceparent", parent(2))])
    ask(service, [("traceparent", parent(99, flags=0))])
    checks = [
        calls.check_request(f"user={SECRET}", "shop"),
        calls.check_request("", "shop", traceparent=parent(4)),
        calls.check_request("", SECRET, traceparent=parent(5)),
    ]
    calls.channel(service.grpc).unary_unary("/ratekeeper.v1.Limiter/CheckMany")(
        pb.CheckManyRequest(checks=checks).SerializeToString(),
        metadata=[("traceparent", parent(3))],
    )
    forwarded = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Uri": f"/login?{SECRET}"}
    entries = [{"key": "user", "value": SECRET}]
    by_http = [
        ("check/shop", None),
        ("auth_request/shop", None),
        ("json", {"domain": "shop", "descriptors": [{"entries": entries}]}),
        ("ratekeeper.v1.Limiter/Check", {"domain": "shop"}),
        ("ratekeeper.v1.Limiter/CheckMany", {"checks": [{"domain": "shop"}]}),
    ]
    with httpx.Client(base_url=service.http, headers=forwarded) as http:
        for number, (path, body) in enumerate(by_http, 6):
            http.post(path, json=body, headers={"Traceparent": parent(number)})

    spans = by_parent(after_stop(service, receiver))
    assert sorted(spans) == list(range(1, 11))
    assert spans[2].attributes == {
        "ratekeeper.domain": "shop",
        "ratekeeper.limit": "user",
        "ratekeeper.verdict": "refused",
        "ratekeeper.reason": "rate",
    }
    assert [n for n in spans if spans[n].is_error] == [5]
    assert spans[5].attributes["error.type"] == "unknown_domain"
    verdicts = [spans[n].attributes["ratekeeper.verdict"] for n in (1, 3, 5, 6, 7)]
    assert verdicts == ["allowed", "refused", "none", "allowed", "refused"]
    assert spans[1].resource["service.name"] == "ratekeeper"
    sent = b"".join(receiver.exports)
    assert SECRET.encode() not in sent
    assert b"192.0.2.1" not in sent


def test_a_traceparent_is_found_in_the_place_of_another_header(serve, receiver):
    service = serve(RULES, env=sending_to(receiver, OTEL_TRACES_SAMPLER="parentbased_always_off"))
    connection = Connection(service.grpc_port, calls.METHOD)
    message, run = calls.request("user=a", domain="shop").SerializeToString(), Run([None] * 4)
    for number, name in enumerate([b"traceparenx", b"traceparent"] * 2):
        connection.call(number, message, 0, parent(number + 1).encode())
        connection.unsent[-2] = connection.unsent[-2].replace(b"traceparent", name)
    connection.flush()
    while connection.open:
        connection.read(run)
    connection.socket.close()
    assert sorted(by_parent(after_stop(service, receiver))) == [2, 4]


def test_a_kept_reading_of_headers_follows_the_traceparent_and_the_token(serve, receiver):
    sampler = {"OTEL_TRACES_SAMPLER": "parentbased_always_off"}
    service = serve(RULES, "--token", "t", env=sending_to(receiver, **sampler))
    token, other = ("authorization", "Bearer t"), ("x-other", parent(99))
    first, second, third, fourth, fifth = (("traceparent", parent(n)) for n in range(1, 6))
    ask(service, [token, first])
    ask(service, [token, second])
    ask(service, [token, other])
    ask(service, [token, third])
    ask(service, [fourth, token])
    refusal = calls.error_of(ask, service, [fifth, ("authorization", "Bearer x")])
    assert refusal.code() == grpc.StatusCode.UNAUTHENTICATED
    assert sorted(by_parent(after_stop(service, receiver))) == [1, 2, 3, 4]


def test_the_clients_and_the_middleware_pass_their_context_on(serve, receiver):
    service = serve(RULES, env=sending_to(receiver, OTEL_TRACES_SAMPLER="parentbased_always_off"))

    def site(environ, start_response):
        start_response("200 OK", [])
        return [b""]

    with Client(service.grpc, domain="shop", timeout=10) as client:
        client.check({"user": "without a span"})
        with in_span(99, flags=0):
            client.check({"user": "unsampled"})
        with in_span(1):
            client.check({"user": SECRET}, limit=Limit("5/m", name="own"))
        with in_span(2):
            transport = httpx.WSGITransport(wsgi.RateLimitMiddleware(site, client))
            assert httpx.Client(transport=transport).get("http://shop/login").status_code == 200

    async def at_once():
        async def check(number):
            with in_span(number):
                await client.check({"user": number})

        async with AsyncClient(service.grpc, domain="shop", timeout=10) as client:
            await asyncio.gather(*map(check, range(4, 40)))
            with in_span(3):
                transport = httpx.ASGITransport(asgi.RateLimitMiddleware(None, client))
                reply = await httpx.AsyncClient(transport=transport).get("http://shop/login")
                assert reply.status_code == 429

    asyncio.run(at_once())
    spans = by_parent(after_stop(service, receiver))
    assert sorted(spans) == list(range(1, 40))
    assert spans[1].attributes["ratekeeper.limit"] == "(inline) own"


def test_the_client_does_not_import_opentelemetry():
    code = (
        "import sys, ratekeeper.testing as t; assert t.FakeClient().check({});"
        "sys.exit('opentelemetry' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_forked_workers_send_by_grpc_under_the_peers_variables(serve, stack):
    receiver = stack.enter_context(collector("grpc"))
    peers = {"TRACING_ENABLED": "true", "TRACING_EXPORTER_PROTOCOL": "grpc", "LOG_LEVEL": "info"}
    env = sending_to(receiver, TRACING_SERVICE_NAMESPACE="edge", REDIS_URL="/unused", **peers)
    service = serve(RULES, "--envoy-env", "--workers", "2", env=env)
    with httpx.Client(headers={"Connection": "close"}) as http:
        for _ in range(40):
            http.get(f"{service.http}/check/shop")
    spans = after_stop(service, receiver)
    assert len({each.trace for each in spans}) == 40
    assert {each.parent for each in spans} == {""}
    assert len({each.resource["service.instance.id"] for each in spans}) == 2
    assert spans[0].resource.items() >= {
        ("service.name", "RateLimit"),
        ("service.namespace", "edge"),
    }
    assert "no effect" not in service.log


def test_a_silent_collector_holds_up_neither_checks_nor_the_stop(serve, receiver):
    bounds = {"OTEL_BSP_MAX_QUEUE_SIZE": "64", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "16"}
    service = serve(RULES, env=sending_to(receiver, **bounds))
    receiver.answering.clear()
    calls.at_once(service, 16, domain="shop")
    wait_until(lambda: receiver.exports)
    assert all(each.allowed for each in calls.at_once(service, 1000, domain="shop"))
    assert len(after_stop(service, receiver)) == 16
    assert "did not take the last spans" in service.log
    assert service.log.count("Queue full") in (1, 2)


def test_a_check_without_a_verdict_is_an_error_without_a_text(serve, receiver):
    service = serve(
        RULES, env=sending_to(receiver), redis=f"redis://127.0.0.1:{free_port()}", ready=False
    )
    assert calls.error_of(ask, service, []).code() == grpc.StatusCode.UNAVAILABLE
    [span] = after_stop(service, receiver)
    assert (span.is_error, span.attributes["error.type"]) == (True, "unavailable")
    assert b"Redis" not in receiver.exports[0]


def test_a_variable_that_the_sdk_refuses_stops_the_start(serve, receiver):
    with pytest.raises(RuntimeError, match="Error: the OTEL_ variables cannot be used"):
        serve(RULES, env=sending_to(receiver, OTEL_BSP_MAX_QUEUE_SIZE="0"))


def test_behind_envoy_a_check_is_the_child_of_envoys_call(serve, stack, program, tmp_path):
    def with_tracer(text):
        return text.replace("stat_prefix: shop", ENVOY_TRACER) + ENVOY_CLUSTER

    receiver = stack.enter_context(collector("grpc"))
    service = serve(RULES, env=sending_to(receiver, OTEL_EXPORTER_OTLP_PROTOCOL="grpc"))
    ports = {8081: service.grpc_port, 9000: service.http_port, 4317: receiver.port}
    url = stack.enter_context(gateway(program("envoy"), tmp_path, ports, with_tracer))
    for header in parent(1), parent(99, flags=0), parent(2):
        reply = httpx.get(f"{url}/login", headers={"traceparent": header})
    assert reply.status_code == 429
    ours = [each for each in after_stop(service, receiver) if each.name == "ratekeeper.check"]
    verdicts = [(int(each.trace, 16), each.attributes["ratekeeper.verdict"]) for each in ours]
    assert verdicts == [(1, "allowed"), (2, "refused")]
    wait_until(lambda: {each.parent for each in ours} <= {each.id for each in receiver.spans})


def test_behind_haproxy_a_check_is_the_child_of_the_end_users_span(
    serve, receiver, stack, program, tmp_path
):
    haproxy = program("haproxy")
    service = serve(RULES, env=sending_to(receiver))
    ports = {8080: service.http_port, 8082: service.spoe_port, 9000: service.http_port}
    url = stack.enter_context(gateway(haproxy, tmp_path, ports))
    httpx.get(f"{url}/login", headers={"traceparent": parent(1)})
    assert by_parent(after_stop(service, receiver))[1].attributes["ratekeeper.limit"] == "login"
