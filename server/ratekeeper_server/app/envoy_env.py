"""Translates envoyproxy/ratelimit's environment variables into our settings."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote, urlencode

from ratekeeper_server.rules.loader import Sources
from ratekeeper_server.settings import parse_address, parse_prefix

_FLAGS: Final = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_SECONDS: Final = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN: Final = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")
_DURATIONS: Final = {
    "redis_timeout": "REDIS_TIMEOUT",
    "max_connection_age": "GRPC_MAX_CONNECTION_AGE",
}
_LEVELS: Final = {"trace": "debug", "warn": "warning", "fatal": "error", "panic": "error"}

# These bear on security or on verdicts, so any value but the default stops the start.
_REFUSED: Final = {
    "GRPC_CLIENT_TLS_SAN": ("", "any certificate from GRPC_CLIENT_TLS_CACERT is accepted"),
    "GRPC_UDS": ("", "Ratekeeper listens only on TCP"),
    "CONFIG_TYPE": ("file", "rules come only from files"),
    "BACKEND_TYPE": ("redis", "counts are kept only in Redis"),
    "REDIS_PERSECOND": ("", "all counts are kept in one Redis"),
    "REDIS_AWS_IAM_AUTH": ("", "have a sidecar keep a fresh token in REDIS_AUTH_FILE"),
    "QUOTA_MODE": ("", "set `quota_mode` on each descriptor"),
    "STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT": ("", "set `count_denied: false` on each limit"),
}
_WARNED_OF: Final = re.compile(
    "USE_STATSD|USE_DOG_STATSD|TRACING_ENABLED|DEBUG_(HOST|PORT)|NEAR_LIMIT_RATIO"
    "|GRPC_MAX_CONNECTION_AGE_GRACE|LOCAL_CACHE_SIZE_IN_BYTES|REDIS_HEALTH_CHECK_ACTIVE_CONNECTION"
    "|FORCE_START_WITHOUT_INITIAL_CONFIG|HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED"
    "|STATSD_.*|PROMETHEUS_(?!ADDR|PATH).*"
)


class _Variables:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def text(self, name: str, default: str = "") -> str:
        return self._environment.get(name) or default

    def is_on(self, name: str) -> bool:
        return _FLAGS.get(self.text(name, "0").lower(), True)

    def flag(self, name: str) -> bool:
        return _FLAGS[self.choice(name, "false", *_FLAGS)]

    def choice(self, name: str, default: str, *others: str) -> str:
        value = self.text(name, default).lower()
        if value not in (default, *others):
            raise ValueError(
                f"{name} must be one of {', '.join(dict.fromkeys((default, *others)))}"
            )
        return value

    def parsed(self, parse: Callable[[str], Any], text: str, names: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{names}: {error}") from None


def translate(environment: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """Our settings, and warnings. Raises ValueError."""
    env = _Variables(environment)
    for name, (default, why) in _REFUSED.items():
        if env.is_on(name) and env.text(name).lower() != default:
            raise ValueError(f"{name} cannot be honoured: {why}")
    ignored = sorted(name for name in environment if _WARNED_OF.fullmatch(name) and env.is_on(name))

    def address(host: str, port: str, usual_port: str) -> Any:
        text = f"{env.text(host, '0.0.0.0')}:{env.text(port, usual_port)}"
        return env.parsed(parse_address, text, f"{host} and {port}")

    root = Path(env.text("RUNTIME_ROOT", "/srv/runtime_data/current"))
    folder = (
        root
        / env.text("RUNTIME_SUBDIRECTORY").lstrip("/")
        / env.text("RUNTIME_APPDIRECTORY", "config").lstrip("/")
    )
    level = env.choice("LOG_LEVEL", "warn", "debug", "info", "warning", "error", *_LEVELS)
    settings = {
        "rules": Sources(
            (folder,),
            any_suffix=True,
            hidden_too=not env.flag("RUNTIME_IGNOREDOTFILES"),
            merge_domains=env.flag("MERGE_DOMAIN_CONFIG"),
        ),
        "redis": _redis_url(env),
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
        "log_format": env.choice("LOG_FORMAT", "text", "json"),
    }
    for ours, theirs in _DURATIONS.items():
        if duration := env.text(theirs):
            settings[ours] = env.parsed(_seconds, duration, theirs)
    if env.flag("USE_PROMETHEUS"):
        place = env.text("PROMETHEUS_ADDR", ":9090")
        if place.startswith(":"):
            place = f"0.0.0.0{place}"
        settings["metrics"] = env.parsed(parse_address, place, "PROMETHEUS_ADDR")
        settings["metrics_route"] = (
            env.text("PROMETHEUS_PATH", "/metrics").lstrip("/").split("/")[0]
        )
    if env.flag("GRPC_SERVER_USE_TLS"):
        settings |= _tls(env)
    warnings = [f"these variables have no effect: {', '.join(ignored)}"] if ignored else []
    return settings, warnings


def _tls(env: _Variables) -> dict[str, Any]:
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


def _seconds(text: str) -> float:
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))
    if _SPAN.sub("", text) or not seconds:
        raise ValueError("give a duration above 0, such as 500ms")
    return seconds


def _credentials(auth: str) -> str:
    user, colon, password = auth.partition(":")
    user, password = (user, password) if colon else ("", auth)
    return f"{quote(user, safe='')}:{quote(password, safe='')}@" if auth else ""


def _redis_url(env: _Variables) -> str:
    kind = env.choice("REDIS_TYPE", "single", "cluster", "sentinel")
    given = env.text("REDIS_URL", "/var/run/nutcracker/ratelimit.sock").strip()
    is_socket_url = given.startswith("unix://")
    given = given.removeprefix("unix://")
    places = [given] if kind == "single" else [each.strip() for each in given.split(",")]
    if kind == "sentinel" and (len(places) < 2 or not all(places)):
        raise ValueError("for Sentinel, REDIS_URL is NAME,HOST:PORT,HOST:PORT")
    credentials = _credentials(env.text("REDIS_AUTH"))
    options = {"auth_file": env.text("REDIS_AUTH_FILE")}
    if credentials and options["auth_file"]:
        raise ValueError("set REDIS_AUTH or REDIS_AUTH_FILE, but not both")
    is_tls = env.flag("REDIS_TLS") or places[-1].startswith("rediss://")
    if is_tls:
        files = {
            "ssl_ca_certs": "CACERT",
            "ssl_certfile": "CLIENT_CERT",
            "ssl_keyfile": "CLIENT_KEY",
        }
        options |= {ours: env.text(f"REDIS_TLS_{theirs}") for ours, theirs in files.items()}
        if env.flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION"):
            options["ssl_check_hostname"] = "false"

    scheme = "rediss" if is_tls else "redis"
    if (
        kind == "single"
        and "://" not in places[0]
        and (is_socket_url or env.choice("REDIS_SOCKET_TYPE", "unix", "tcp") == "unix")
    ):
        if is_tls or not places[0].startswith("/"):
            raise ValueError("for a REDIS_URL of HOST:PORT, or for TLS, set REDIS_SOCKET_TYPE=tcp")
        return _with_options(f"unix://{credentials}{quote(places[0])}", options)

    name = f"/{quote(places.pop(0), safe='')}" if kind == "sentinel" else ""
    if kind == "sentinel":
        scheme += "+sentinel"
        options["sentinel_auth"] = env.text("REDIS_SENTINEL_AUTH")
    hosts = []
    for place in places:
        own, at, host = place.split("://")[-1].rpartition("@")
        credentials = credentials or own + at
        hosts.append(host)
    return _with_options(f"{scheme}://{credentials}{','.join(hosts)}{name}", options)


def _with_options(url: str, options: Mapping[str, str]) -> str:
    query = urlencode({name: value for name, value in options.items() if value})
    return f"{url}{'&' if '?' in url else '?'}{query}" if query else url
