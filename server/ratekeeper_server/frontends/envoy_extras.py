"""What envoyproxy/ratelimit's options do to a reply: headers, dynamic metadata and shadow mode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ratekeeper.v1.envoy_pb2 import RateLimitDescriptor, RateLimitRequest, RateLimitResponse, Unit
from ratekeeper_server.rules.matching.matcher import DescriptorRule


@dataclass(frozen=True)
class Extras:
    """The options that are on."""

    headers: tuple[str, ...]  # These name limit, remaining and reset. There are none if it is off.
    metadata: bool
    shadow: bool  # Every reply is OK, whatever its statuses say.

    def add(self, request: bytes, encoded: bytes, rules: Sequence[DescriptorRule] | None) -> bytes:
        reply = RateLimitResponse.FromString(encoded)
        if self.headers and rules:
            _add_headers(reply, rules, self.headers)
        if self.metadata and rules:
            _add_metadata(reply, RateLimitRequest.FromString(request), rules)
        if self.shadow:
            reply.overall_code = reply.OK
        return reply.SerializeToString()


def _add_headers(
    reply: RateLimitResponse, rules: Sequence[DescriptorRule], names: tuple[str, ...]
) -> None:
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


def _add_metadata(
    reply: RateLimitResponse, request: RateLimitRequest, rules: Sequence[DescriptorRule]
) -> None:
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
