"""Writes Envoy's clusters, and so says how Envoy reaches Ratekeeper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from ratekeeper_server.gateway_config.yaml_text import fill, joined, scalar, sequence
from ratekeeper_server.settings import Address, is_ip_address

LOCAL_INSTANCE: Final = Address("127.0.0.1", 8081)
_SECOND_INSTANCE: Final = Address("127.0.0.1", 8091)


@dataclass(frozen=True, kw_only=True, repr=False)  # Its token is a secret.
class Service:
    """How Envoy calls Ratekeeper. The files and the variable are on Envoy's side."""

    name: str
    addresses: Sequence[Address]
    fail_closed: bool
    token: str
    token_variable: str
    tls_ca: str
    tls_name: str
    tls_cert: str
    tls_key: str


def service_cluster(service: Service) -> str:
    name = scalar(service.name)
    return fill(
        "cluster",
        name=name,
        tls=service.tls_ca and _tls(service),
        endpoints=endpoints(name, service.addresses),
    )


def endpoints(cluster: str, addresses: Sequence[Address]) -> str:
    """Write where a cluster's hosts are. A host name stands for all of its addresses."""
    listed = _listed(addresses)
    if list(addresses) == [LOCAL_INSTANCE]:
        listed = joined(listed, f"# For a second instance: {_listed([_SECOND_INSTANCE])}")
    discovery = "" if all(is_ip_address(each.host) for each in addresses) else fill("dns")
    return fill("endpoints", name=cluster, discovery=discovery, endpoints=listed)


def socket_address(address: Address) -> str:
    return f"{{socket_address: {{address: {scalar(address.host)}, port_value: {address.port}}}}}"


def _listed(addresses: Sequence[Address]) -> str:
    return sequence(f"endpoint: {{address: {socket_address(each)}}}" for each in addresses)


def _tls(service: Service) -> str:
    """Envoy checks a certificate's name only when told to, so the names are always listed."""
    names = [service.tls_name] if service.tls_name else [each.host for each in service.addresses]
    chain, key = scalar(service.tls_cert), scalar(service.tls_key)
    own = f"{{certificate_chain: {{filename: {chain}}}, private_key: {{filename: {key}}}}}"
    return fill(
        "tls",
        ca=scalar(service.tls_ca),
        sni="" if is_ip_address(names[0]) else f"sni: {scalar(names[0])}",
        certificate=service.tls_cert and f"tls_certificates: [{own}]",
        names=sequence(
            f"{{san_type: {'IP_ADDRESS' if is_ip_address(name) else 'DNS'}, "
            f"matcher: {{exact: {scalar(name)}}}}}"
            for name in dict.fromkeys(names)
        ),
    )
