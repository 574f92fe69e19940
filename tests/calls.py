"""Calls ShouldRateLimit with grpcio."""

from functools import cache

import grpc
import httpx
from prometheus_client.parser import text_string_to_metric_families

from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor, RateLimitRequest, RateLimitResponse

METHOD = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
OK, OVER = RateLimitResponse.OK, RateLimitResponse.OVER_LIMIT


def as_bytes(text):
    return text if isinstance(text, bytes) else str(text).encode()


def descriptor(*entries, cost=None, **fields):
    """Entries are "key=value", or pairs."""
    pairs = [entry.split("=", 1) if isinstance(entry, str) else entry for entry in entries]
    return RateLimitDescriptor(
        entries=[{"key": as_bytes(key), "value": as_bytes(value)} for key, value in pairs],
        hits_addend=None if cost is None else {"value": cost},
        **fields,
    )


def request(*descriptors, domain="test", **fields):
    descriptors = [descriptor(*d.split()) if isinstance(d, str) else d for d in descriptors]
    return RateLimitRequest(domain=as_bytes(domain), descriptors=descriptors, **fields)


@cache
def channel(address):
    return grpc.insecure_channel(address)


def method(service):
    return channel(service.grpc).unary_unary(
        METHOD, RateLimitRequest.SerializeToString, RateLimitResponse.FromString
    )


def ask(service, *descriptors, timeout=10, **fields):
    """Descriptors are "key=value key=value", or messages."""
    return method(service)(request(*descriptors, **fields), timeout=timeout)


def passes(service, *descriptors, **fields):
    return ask(service, *descriptors, **fields).overall_code == OK


def remaining(service, entries, **fields):
    """What is left, without spending any."""
    reply = ask(service, descriptor(*entries.split(), cost=0), **fields)
    return reply.statuses[0].limit_remaining


def error_of(call, *arguments, **options):
    """The gRPC error that the call ends in, or None."""
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error


def samples(url):
    families = text_string_to_metric_families(httpx.get(url).text)
    return [sample for family in families for sample in family.samples]


def metric(service, name):
    found = samples(f"{service.http}/metrics")
    return sum(sample.value for sample in found if sample.name == f"ratekeeper_{name}")


def api(service, name, message, reply):
    call = channel(service.grpc).unary_unary(
        f"/ratekeeper.v1.Limiter/{name}", type(message).SerializeToString, reply.FromString
    )
    return call(message, timeout=10)


def check_request(attributes="", domain="test", **fields):
    """Attributes are "name=value name=value"."""
    pairs = [each.split("=", 1) for each in attributes.split()]
    listed = [{"name": name, "value": value} for name, value in pairs]
    return pb.CheckRequest(domain=domain, attributes=listed, **fields)


def check(service, attributes="", **fields):
    return api(service, "Check", check_request(attributes, **fields), pb.Decision)


def check_many(service, checks):
    return api(
        service, "CheckMany", pb.CheckManyRequest(checks=checks), pb.CheckManyResponse
    ).decisions


def at_once(service, count, attributes="", **fields):
    return check_many(service, [check_request(attributes, **fields)] * count)


def on_lease(service, name, lease):
    return api(service, name, pb.LeaseRequest(lease=lease), pb.LeaseResponse).held


def settle(service, receipt, cost):
    return api(
        service, "Settle", pb.SettleRequest(receipt=receipt, cost=cost), pb.SettleResponse
    ).settled


def counters_in(db):
    """The number of keys but for the named ones, such as the list of inline limits."""
    return len(db.keys("*}[^:]*"))


def used(service, attributes, domain="test"):
    """What a caller has used of each of its limits, in the shared Redis."""
    asked = pb.UsageRequest(domain=domain, attributes=check_request(attributes).attributes)
    return [each.used for each in api(service, "Usage", asked, pb.UsageResponse).limits]
