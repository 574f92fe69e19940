"""Writes the EnvoyFilter by which Istio adds our filters and cluster to some of its proxies."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from ratekeeper_server.gateway_config.cluster import Service, service_cluster
from ratekeeper_server.gateway_config.filters import http_filters, manager_settings
from ratekeeper_server.gateway_config.needs import Needs
from ratekeeper_server.gateway_config.yaml_text import fill, joined, scalar, sequence


@dataclass(frozen=True)
class Workload:
    """The proxies that an EnvoyFilter changes."""

    namespace: str
    labels: Mapping[str, str]
    is_sidecar: bool
    port: int | None  # Without one, it changes all their HTTP listeners.


def envoy_filter(needs: Needs, service: Service, workload: Workload) -> str:
    context = "SIDECAR_INBOUND" if workload.is_sidecar else "GATEWAY"
    port = f"portNumber: {workload.port}" if workload.port else ""
    patch = partial(fill, "listener_patch", context=context, port=port)
    manager = fill("manager_patch", manager=manager_settings(needs))
    patches = [patch(target="NETWORK_FILTER", sub_filter="", operation="MERGE", value=manager)]
    # Istio applies patches in their order, so each filter comes after the one before it.
    router = "subFilter: {name: envoy.filters.http.router}"
    patches += [
        patch(target="HTTP_FILTER", sub_filter=router, operation="INSERT_BEFORE", value=each)
        for each in http_filters(needs, service)
    ]
    labels = [f"{scalar(key)}: {scalar(value)}" for key, value in workload.labels.items()]
    return fill(
        "envoy_filter",
        name=scalar(service.name),
        namespace=scalar(workload.namespace),
        labels=joined(*labels),
        context=context,
        cluster=service_cluster(service),
        listener_patches=sequence(patches),
    )
