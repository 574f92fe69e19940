"""Stands in for Istio: applies an EnvoyFilter's patches to a proxy that has no limits."""

import yaml

from harness.processes import ROOT
from tests.gateway_config.printed import manager_of


def plain_proxy():
    """Return the Envoy example, without anything that is there for Ratekeeper."""
    proxy = yaml.safe_load((ROOT / "examples/envoy/envoy.yaml").read_text())
    manager = manager_of(proxy)
    del manager["http_filters"][:-1], manager["local_reply_config"]
    del manager["http2_protocol_options"], manager["use_remote_address"]
    del proxy["static_resources"]["clusters"][1:]
    return proxy


def patched(envoy_filter, context):
    """Return a proxy's configuration. Only a gateway goes by its peer's address, as in Istio."""
    proxy = plain_proxy()
    manager = manager_of(proxy)
    manager["use_remote_address"] = context == "GATEWAY"
    for each in yaml.safe_load(envoy_filter)["spec"]["configPatches"]:
        match, patch = each["match"], each["patch"]
        if match["context"] != context:
            continue
        if (each["applyTo"], patch["operation"]) == ("CLUSTER", "ADD"):
            proxy["static_resources"]["clusters"].append(patch["value"])
            continue
        wanted = match["listener"]["filterChain"]["filter"]
        assert wanted["name"] == "envoy.filters.network.http_connection_manager"
        if (each["applyTo"], patch["operation"]) == ("NETWORK_FILTER", "MERGE"):
            manager |= patch["value"]["typed_config"]  # The two have no field in common.
        else:
            assert (each["applyTo"], patch["operation"]) == ("HTTP_FILTER", "INSERT_BEFORE")
            names = [present["name"] for present in manager["http_filters"]]
            manager["http_filters"].insert(names.index(wanted["subFilter"]["name"]), patch["value"])
    return yaml.safe_dump(proxy)
