"""The two optional parts of envoyproxy/ratelimit's reply: headers and dynamic metadata."""

from dataclasses import dataclass
from typing import Any

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor, RateLimitRequest, RateLimitResponse, Unit
from ratekeeper_server.rules.matching.descriptor_tree import Rule


@dataclass(frozen=True)
class Extras:
    headers: tuple[str, ...]  # the names for limit, remaining and reset; none for no headers
    metadata: bool

    def add(self, request: RateLimitRequest, encoded: bytes, rules: list[Rule]) -> bytes:
        reply = RateLimitResponse.FromString(encoded)
        if self.headers:
            _add_headers(reply, rules, self.headers)
        if self.metadata:
            _add_metadata(reply, request, rules)
        return reply.SerializeToString()


def _add_headers(reply: RateLimitResponse, rules: list[Rule], names: tuple[str, ...]) -> None:
    limited = [(s, rule.limit) for s, rule in zip(reply.statuses, rules, strict=True) if rule.limit]
    if not limited:
        return
    denied = [s for s, limit in limited if s.code == reply.OVER_LIMIT and not limit.quota]
    status = denied[-1] if denied else min((s for s, _ in limited), key=lambda s: s.limit_remaining)
    values = (
        status.current_limit.requests_per_unit,
        status.limit_remaining,
        status.duration_until_reset.seconds,
    )
    for name, value in zip(names, values, strict=True):
        reply.response_headers_to_add.add(key=name, value=str(value))


def _add_metadata(reply: RateLimitResponse, request: RateLimitRequest, rules: list[Rule]) -> None:
    passed: dict[str, Any] = {}
    for status, rule in zip(reply.statuses, rules, strict=True):
        if status.code == reply.OK:
            passed = _merged(passed, rule.metadata)
    reply.dynamic_metadata["domain"] = _text(request.domain)
    reply.dynamic_metadata["descriptors"] = [_described(each) for each in request.descriptors]
    if request.hits_addend:
        reply.dynamic_metadata["hitsAddend"] = request.hits_addend
    if passed:
        reply.dynamic_metadata["metadata"] = passed


def _described(descriptor: RateLimitDescriptor) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "entries": [_text(e.key + b"=" + e.value) for e in descriptor.entries]
    }
    if descriptor.HasField("limit"):
        count, unit = descriptor.limit.requests_per_unit, descriptor.limit.unit
        unit_name = Unit.Name(unit) if unit in Unit.values() else unit
        fields["limit"] = (f"requests_per_unit:{count} " if count else "") + f"unit:{unit_name}"
    if descriptor.HasField("hits_addend"):
        fields["hitsAddend"] = descriptor.hits_addend.value
    return fields


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """A deep merge in which the first value wins."""
    merged = second | first
    for key in first.keys() & second.keys():
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            merged[key] = _merged(first[key], second[key])
    return merged


def _text(value: bytes) -> str:
    return value.decode(errors="replace")
