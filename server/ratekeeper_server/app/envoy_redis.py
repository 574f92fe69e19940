"""Makes a Redis URL from envoyproxy/ratelimit's environment variables."""

from collections.abc import Mapping
from urllib.parse import quote, urlencode

from ratekeeper_server.app.variables import Variables


def _credentials(auth: str) -> str:
    user, colon, password = auth.partition(":")
    user, password = (user, password) if colon else ("", auth)
    return f"{quote(user, safe='')}:{quote(password, safe='')}@" if auth else ""


def redis_url(env: Variables) -> str:
    """Raises ValueError."""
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
