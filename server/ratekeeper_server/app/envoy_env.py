"""Translates envoyproxy/ratelimit's environment variables into our settings."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from ratekeeper_server.app.envoy_redis import redis_url
from ratekeeper_server.app.variables import Variables
from ratekeeper_server.rules.files.sources import MAX_FILE_BYTES, Sources
from ratekeeper_server.settings import Address, XdsSettings, parse_address, parse_prefix

_HEADER: Final = re.compile(r"[A-Za-z0-9_.-]+:[ -~]*")
_LEVELS: Final = {"trace": "debug", "warn": "warning", "fatal": "error", "panic": "error"}

# These bear on security or on verdicts, so any value but the default stops the start.
_REFUSED: Final = {
    "GRPC_CLIENT_TLS_SAN": ("", "any certificate from GRPC_CLIENT_TLS_CACERT is accepted"),
    "GRPC_UDS": ("", "Ratekeeper listens only on TCP"),
    "BACKEND_TYPE": ("redis", "counts are kept only in Redis"),
    "REDIS_PERSECOND": ("", "all counts are kept in one Redis"),
    "REDIS_AWS_IAM_AUTH": ("", "have a sidecar keep a fresh token in REDIS_AUTH_FILE"),
    "QUOTA_MODE": ("", "set `quota_mode` on each descriptor"),
    "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT": ("", "set `count_denied: false` on each limit"),
}
_WARNED_OF: Final = re.compile(
    "USE_STATSD|USE_DOG_STATSD|DEBUG_(HOST|PORT)|NEAR_LIMIT_RATIO"
    "|GRPC_MAX_CONNECTION_AGE_GRACE|LOCAL_CACHE_SIZE_IN_BYTES|REDIS_HEALTH_CHECK_ACTIVE_CONNECTION"
    "|STATSD_.*|PROMETHEUS_(?!ADDR|PATH).*"
)


def translate(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Our settings, and warnings. Raises ValueError."""
    env = Variables(environment)
    for name, (default, why) in _REFUSED.items():
        if env.is_on(name) and env.text(name).lower() != default:
            raise ValueError(f"{name} cannot be honoured: {why}")
    ignored = sorted(name for name in environment if _WARNED_OF.fullmatch(name) and env.is_on(name))

    def address(host: str, port: str, usual_port: str) -> Any:
        text = f"{env.text(host)}:{env.text(port, usual_port)}"
        return env.parsed(_listening_address, text, f"{host} and {port}")

    level = env.choice("LOG_LEVEL", "warn", "debug", "info", "warning", "error", *_LEVELS)
    settings = {
        "rules": rule_sources(environment),
        "ready_before_rules": env.flag("FORCE_START_WITHOUT_INITIAL_CONFIG"),
        "ready_needs_domain": env.flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED"),
        "redis": redis_url(env),
        "grpc": address("GRPC_HOST", "GRPC_PORT", "8081"),
        "http": address("HOST", "PORT", "8080"),
        "prefix": env.parsed(parse_prefix, env.text("CACHE_KEY_PREFIX"), "CACHE_KEY_PREFIX"),
        "envoy_headers": env.flag("LIMIT_RESPONSE_HEADERS_ENABLED"),
        "envoy_header_names": tuple(
            env.text(f"LIMIT_{each.upper()}_HEADER", f"RateLimit-{each}")
            for each in ("Limit", "Remaining", "Reset")
        ),
        "envoy_metadata": env.flag("RESPONSE_DYNAMIC_METADATA"),
        "envoy_shadow": env.flag("SHADOW_MODE"),
        "envoy_metrics": True,
        "log_level": _LEVELS.get(level, level),
        "log_format": "json" if env.text("LOG_FORMAT").lower() == "json" else "text",
    }
    if timeout := env.seconds("REDIS_TIMEOUT"):  # A Redis that hangs must be given up some time.
        settings["redis_timeout"] = timeout
    if (age := env.seconds("GRPC_MAX_CONNECTION_AGE")) is not None:
        settings["max_connection_age"] = age
    if env.choice("CONFIG_TYPE", "file", "grpc_xds_sotw") != "file":
        settings["xds"] = _xds(env)
    if env.flag("USE_PROMETHEUS"):
        place = env.text("PROMETHEUS_ADDR", ":9090")
        settings["metrics"] = env.parsed(_listening_address, place, "PROMETHEUS_ADDR")
        settings["metrics_route"] = (
            env.text("PROMETHEUS_PATH", "/metrics").lstrip("/").split("/")[0]
        )
    if env.flag("GRPC_SERVER_USE_TLS"):
        settings |= _tls(env)
    warnings = [f"these variables have no effect: {', '.join(ignored)}"] if ignored else []
    return settings, warnings


def rule_sources(environment: Mapping[str, str]) -> Sources:
    """Return the files that envoyproxy/ratelimit would read. Raises ValueError."""
    env = Variables(environment)
    folder = Path(
        env.text("RUNTIME_ROOT", "/srv/runtime_data/current"),
        env.text("RUNTIME_SUBDIRECTORY").lstrip("/"),
        env.text("RUNTIME_APPDIRECTORY", "config").lstrip("/"),
    )
    # When it watches the root, it takes `config.b.yaml` for `config/b.yaml`.
    has_siblings = env.flag("RUNTIME_WATCH_ROOT", "true")
    return Sources(
        (folder.parent if has_siblings else folder,),
        stem=folder.name if has_siblings else "",
        any_suffix=True,
        may_be_empty=True,
        hidden_too=not env.flag("RUNTIME_IGNOREDOTFILES"),
        merge_domains=env.flag("MERGE_DOMAIN_CONFIG"),
    )


def _listening_address(text: str) -> Address:
    """Read an address as Go does, for which all of IPv4 includes IPv6."""
    host, _, port = text.rpartition(":")
    if host.strip("[]") in ("", "0.0.0.0", "::"):
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return parse_address(f"{host}:{port}")


def _xds(env: Variables) -> XdsSettings:
    has_tls = env.flag("CONFIG_GRPC_XDS_SERVER_USE_TLS")
    names = "SERVER_TLS_CACERT", "CLIENT_TLS_CERT", "CLIENT_TLS_KEY"
    ca, cert, key = (env.file(f"CONFIG_GRPC_XDS_{name}") if has_tls else None for name in names)
    if bool(cert) != bool(key):
        raise ValueError("give both CONFIG_GRPC_XDS_CLIENT_TLS_CERT and its _KEY, or neither")
    size = "XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES"
    headers = env.pairs("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", ":")
    if not all(_HEADER.fullmatch(f"{name}:{value}") for name, value in headers):
        raise ValueError(
            "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS must be NAME:VALUE,... in ASCII"
        )
    first_pause = env.seconds("XDS_CLIENT_BACKOFF_INITIAL_INTERVAL") or 0.25
    return XdsSettings(
        address=env.text("CONFIG_GRPC_XDS_SERVER_URL", "localhost:18000"),
        node_id=env.text("CONFIG_GRPC_XDS_NODE_ID", "default"),
        node_metadata=env.pairs("CONFIG_GRPC_XDS_NODE_METADATA", "="),
        headers=tuple((name.lower(), value) for name, value in headers),
        has_tls=has_tls,
        ca=ca,
        cert=cert,
        key=key,
        server_name=env.text("CONFIG_GRPC_XDS_SERVER_TLS_SAN"),
        max_message=min(env.parsed(int, env.text(size, "0"), size), 2**31 - 1) or MAX_FILE_BYTES,
        first_pause=first_pause,
        longest_pause=env.seconds("XDS_CLIENT_BACKOFF_MAX_INTERVAL") or max(first_pause, 5),
    )


def _tls(env: Variables) -> dict[str, Any]:
    cert, key = env.text("GRPC_SERVER_TLS_CERT"), env.text("GRPC_SERVER_TLS_KEY")
    if not (cert and key):
        raise ValueError("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY")
    client_ca = env.text("GRPC_CLIENT_TLS_CACERT")
    return {
        "tls_cert": Path(cert),
        "tls_key": Path(key),
        "tls_client_ca": Path(client_ca) if client_ca else None,
        "tls_ports": ("gRPC",),
    }
