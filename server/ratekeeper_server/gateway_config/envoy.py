"""Writes a configuration for a plain Envoy: a whole one, or the parts to paste into another."""

from ratekeeper_server.gateway_config.cluster import (
    Service,
    endpoints,
    service_cluster,
    socket_address,
)
from ratekeeper_server.gateway_config.filters import http_filters, manager_settings
from ratekeeper_server.gateway_config.needs import Needs
from ratekeeper_server.gateway_config.yaml_text import fill, scalar, sequence
from ratekeeper_server.settings import Address


def bootstrap(needs: Needs, service: Service, listen: Address, app: Address) -> str:
    """Write a file for `envoy -c`, with one listener in front of one application."""
    return fill(
        "bootstrap",
        domain=scalar(needs.domain),
        listen=socket_address(listen),
        app=endpoints("app", [app]),
        **_blocks(needs, service),
    )


def parts(needs: Needs, service: Service) -> str:
    return fill("parts", **_blocks(needs, service))


def _blocks(needs: Needs, service: Service) -> dict[str, str]:
    return {
        "manager": manager_settings(needs),
        "filters": sequence(http_filters(needs, service)),
        "cluster": sequence([service_cluster(service)]),
    }
