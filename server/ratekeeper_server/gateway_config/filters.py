"""Writes the HTTP filters and the connection manager's settings that meet a domain's needs."""

from typing import Final

from ratekeeper_server.gateway_config.cluster import Service
from ratekeeper_server.gateway_config.needs import HOPS_HEADER, Needs
from ratekeeper_server.gateway_config.sources import Entry, Kind
from ratekeeper_server.gateway_config.yaml_text import fill, joined, scalar, sequence, under

_REPLY_HEADERS: Final = (
    "enable_x_ratelimit_headers: DRAFT_VERSION_03\nenable_retry_after_header: true"
)
_NOTE_STATUS: Final = (
    '- {header: ":status", on_header_present: {metadata_namespace: ratekeeper, key: status}}'
)
_HIDE_HOPS: Final = (
    f"request_rules: [{{header: {HOPS_HEADER}, "
    "on_header_present: {metadata_namespace: ratekeeper, key: hops}, remove: true}]"
)


def http_filters(needs: Needs, service: Service) -> list[str]:
    """Write the filters that go before the router, in their order."""
    rate_limit = fill(
        "rate_limit",
        domain=scalar(needs.domain),
        fails_closed=str(service.fail_closed).lower(),
        reply_headers=_REPLY_HEADERS if needs.is_by_descriptor else "",
        cluster=scalar(service.name),
        token=_token(service),
        rate_limits=_rate_limits(needs),
    )
    # The last filter is there for any rules, since an application's costs are never for end users.
    responses = fill(
        "responses",
        request_rules=_HIDE_HOPS if needs.lists_hops else "",
        status=_NOTE_STATUS if needs.has_reports else "",
    )
    return [fill("bound"), rate_limit, responses]


def manager_settings(needs: Needs) -> str:
    mappers = sequence(fill("mapper", status=str(each)) for each in sorted(needs.statuses))
    return joined(
        "http2_protocol_options: {max_concurrent_streams: 100}",
        fill("hops", header=HOPS_HEADER) if needs.lists_hops else "",
        mappers and "# The protocol can only say 429, so each other status needs a mapper.",
        under("local_reply_config", under("mappers", mappers)),
    )


def _token(service: Service) -> str:
    """Envoy reads this value as a format, which can name a variable, and in which % is %%."""
    value = service.token.replace("%", "%%")
    if service.token_variable:
        value = f"%ENVIRONMENT({service.token_variable})%"
    return value and f"initial_metadata: [{{key: ratekeeper-token, value: {scalar(value)}}}]"


def _rate_limits(needs: Needs) -> str:
    items = [_descriptor(each) for each in needs.descriptors]
    # Without descriptors the list stays out, because even an ending would hide the routes' lists.
    if items and (needs.has_slots or needs.has_reports):
        items.append(fill("ending", report=fill("report") if needs.has_reports else ""))
    return under("rate_limits", sequence(items))


def _descriptor(entries: tuple[Entry, ...]) -> str:
    actions = [_action(each) for each in entries]
    if len(actions) == 1 and "\n" not in actions[0]:
        return f"actions: [{{{actions[0]}}}]"
    return under("actions", sequence(actions))


def _action(entry: Entry) -> str:
    key, (kind, text) = scalar(entry.key), entry.source
    match kind:
        case Kind.ENVOY:
            return f"{key}: {{}}"
        case Kind.HEADER if text.startswith(":"):
            return f"request_headers: {{header_name: {scalar(text)}, descriptor_key: {key}}}"
        case Kind.HEADER:
            return fill("header", key=key, header=scalar(text))
        case Kind.METADATA:
            return f"metadata: {{descriptor_key: {key}, {_metadata_key(text)}}}"
        case Kind.VALUE if "%" in text:
            # Only some Envoys read a generic key's value as a format, so no escape suits all.
            # The default of metadata that nothing sets is plain text in each.
            unset = _metadata_key("ratekeeper/unset")
            return f"metadata: {{descriptor_key: {key}, default_value: {scalar(text)}, {unset}}}"
        case Kind.VALUE:
            return f"generic_key: {{descriptor_key: {key}, descriptor_value: {scalar(text)}}}"


def _metadata_key(place: str) -> str:
    owner, *keys = map(scalar, place.split("/"))
    path = ", ".join(f"{{key: {each}}}" for each in keys)
    return f"metadata_key: {{key: {owner}, path: [{path}]}}"
