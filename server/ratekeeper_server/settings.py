"""What `serve` is told, and how options are read."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # This is slow to import, and `--help` does not need it.
    from ratekeeper_server.rules.files.sources import Sources


class Address(NamedTuple):
    """A host and a port to listen on."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    if not (colon and host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8081 or 0.0.0.0:8081")
    return Address(host.strip("[]"), int(port))


def is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_time(text: str) -> float:
    """Read a time in ISO 8601 as a Unix time. Raises ValueError."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("give a time such as 2030-01-31T18:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def parse_prefix(text: str) -> str:
    if text.partition("{")[2].startswith("}"):
        raise ValueError("empty braces would leave the keys without a hash tag")
    return text


def parse_token(text: str) -> str:
    token = text.strip()  # A secret's file often ends in a newline.
    if not (token.isascii() and token.isprintable()) or (text and not token):
        raise ValueError("it must be printable ASCII")
    return token


def scratch_folder() -> str | None:
    """Return where private files go. A container can write to /dev/shm even on a read-only root."""
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


@dataclass(frozen=True, kw_only=True, repr=False)  # Its headers may be secrets.
class XdsSettings:
    """Where the control plane is, and how to call it."""

    address: str
    node_id: str
    node_metadata: tuple[tuple[str, str], ...]
    headers: tuple[tuple[str, str], ...]
    has_tls: bool
    ca: Path | None
    cert: Path | None
    key: Path | None
    server_name: str
    max_message: int
    first_pause: float  # The pause before connecting again doubles from this to the next.
    longest_pause: float


@dataclass(frozen=True, kw_only=True)
class TracingSettings:
    """Which checks become spans, and how those are sent."""

    protocol: str  # OTLP goes by `http` or by `grpc`.
    ratio: float
    follows_parent: bool  # If so, the ratio is only for checks that come without a parent.
    resource: tuple[tuple[str, str], ...] = ()  # These attributes win over the SDK's own.

    @property
    def package(self) -> str:
        """The package that has the protocol's exporter."""
        return f"opentelemetry.exporter.otlp.proto.{self.protocol}"


@dataclass(frozen=True, kw_only=True, repr=False)  # A repr would show the secrets.
class Settings:
    """Everything that `serve` has been told."""

    rules: Sources
    redis: str
    redis_timeout: float
    redis_memory: int | None  # This and the next are in megabytes.
    standby_memory: int
    max_delay: float
    data_dir: Path
    prefix: str
    secret: str
    grpc: Address
    http: Address
    spoe: Address | None
    admin: Address
    needs_admin: bool  # If not, a second instance on one machine may start without the admin port.
    admin_token: str
    name: str
    workers: int
    max_connection_age: float
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    tls_ports: tuple[str, ...] = ("gRPC", "HTTP")
    token: str
    log_level: str
    log_format: str
    log_refusals: str
    envoy_headers: bool
    envoy_metadata: bool
    envoy_header_names: tuple[str, ...] = (
        "RateLimit-Limit",
        "RateLimit-Remaining",
        "RateLimit-Reset",
    )
    xds: XdsSettings | None = None  # If it is set, the rules come from there.
    tracing: TracingSettings | None = None
    ready_before_rules: bool = False  # If not, readiness waits for the control plane's first rules.
    ready_needs_domain: bool = False  # The instance is ready only while its rules have a domain.
    envoy_shadow: bool = False
    envoy_metrics: bool = False
    metrics: Address | None = None  # This port serves the metrics alone.
    metrics_route: str = "metrics"
