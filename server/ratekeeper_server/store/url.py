"""Reads a Redis URL, and makes pools of connections with its options."""

import re
from typing import Any, Final
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.maint_notifications import MaintNotificationsConfig

from ratekeeper_server.store.credentials import CredentialFile, split_login
from ratekeeper_server.store.tls import tls_options

Node = tuple[str, int]

_OPTIONS: Final[Any] = {
    "retry": Retry(NoBackoff(), 0),  # A command that may have run must not be sent again.
    "decode_responses": False,
    "protocol": 2,
    "driver_info": None,
    "maint_notifications_config": MaintNotificationsConfig(enabled=False),
}
_FORMS: Final = (
    "for Redis, use redis://HOST:PORT, rediss://HOST:PORT, unix:///PATH, "
    "redis+sentinel://HOST:PORT,HOST:PORT/NAME or embedded, and percent-encode a password's / ? #"
)


class RedisUrl:
    """The servers that a URL names, and the way to connect to them and to their peers."""

    def __init__(self, url: str, timeout: float) -> None:
        """Raises ValueError, whose message never repeats the URL: it may hold a password.

        The timeout applies to each step, such as a handshake or a command, so that a distant
        server gets time for all the round trips that connecting takes.
        """
        try:
            parts = urlsplit(
                url.replace(",", "%2C") if url.startswith("unix:") else _first_host(url)
            )
            scheme = parts.scheme.removesuffix("+sentinel")
            hosts = url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]
            places = [urlsplit(f"//{host}") for host in hosts.split(",")]
            usual_port = 6379 if scheme == parts.scheme else 26379
            self.nodes = [
                (each.hostname or "localhost", each.port or usual_port) for each in places
            ]
        except ValueError:
            raise ValueError(_FORMS) from None
        self.sentinel_name = name = unquote(parts.path[1:]) if scheme != parts.scheme else None
        if (
            scheme not in ("redis", "rediss", "unix")
            or "@" in parts.path + parts.fragment + parts.query
            or (scheme != "unix" and not all(each.hostname for each in places))
            or name == ""
        ):
            raise ValueError(_FORMS)
        self.is_unix, self._is_tls = scheme == "unix", scheme == "rediss"
        query = dict(parse_qsl(parts.query))
        self.auth_file = query.pop("auth_file", "")
        *user, password = split_login(query.pop("sentinel_auth", "").encode())
        sentinel_login = {"username": user[0] if user else None, "password": password or None}
        sentinel_login = _with_file(sentinel_login, query.pop("sentinel_auth_file", ""))
        plain = f"{scheme}://{parts.netloc}{'' if name else parts.path}?{urlencode(query)}"
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), timeout)
        try:
            self._options = _with_file(timeouts | parse_url(plain) | _OPTIONS, self.auth_file)
            self.pool(self.nodes[0]).make_connection()
        except (TypeError, ValueError, exceptions.RedisError) as error:
            raise ValueError(f"the Redis URL has a bad option: {error}") from None
        tls = {key: value for key, value in self._options.items() if key.startswith("ssl_")}
        self._sentinel_options = timeouts | tls | sentinel_login | _OPTIONS
        self.database = int(self._options.get("db", 0))

    def pool(self, node: Node, is_sentinel: bool = False) -> ConnectionPool:
        options = dict(self._sentinel_options if is_sentinel else self._options)
        if not self.is_unix:
            options["host"], options["port"] = node
        if self._is_tls:
            options |= tls_options(options, node[0], [host for host, _ in self.nodes])
        return ConnectionPool(**options)


def _with_file(options: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the options with their credentials taken from a file, if there is one."""
    if not path:
        return options
    if options.get("password"):
        raise ValueError("give a password or a file that has it, but not both")
    provider = CredentialFile(path, options.get("username"))
    return options | {"username": None, "credential_provider": provider}


def _first_host(url: str) -> str:
    start, at, rest = url.rpartition("@")
    return start + at + re.sub(r",[^/?]*", "", rest, count=1)
