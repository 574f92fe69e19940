"""TLS to servers whose certificates name a host, while a cluster or a sentinel gives addresses."""

import ssl
from collections.abc import Mapping, Sequence
from typing import Any, Final

from redis.asyncio.connection import SSLConnection

from ratekeeper_server.settings import is_ip_address

_MISMATCHES: Final = 62, 64  # These are OpenSSL's codes for a wrong host name and a wrong address.


def tls_options(options: Mapping[str, Any], host: str, url_hosts: Sequence[str]) -> dict[str, Any]:
    """Return what to add to redis-py's options for a TLS connection to this host."""
    names = [each for each in url_hosts if not is_ip_address(each)] if is_ip_address(host) else []
    added = {"connection_class": _NamedConnection, "names": [*dict.fromkeys(names), host]}
    # Python's default demands extensions that some providers' certificates lack.
    # Without this flag, the chain, the dates and the name are still verified.
    if ssl.VERIFY_X509_STRICT not in options.get("ssl_include_verify_flags", ()):
        excluded = options.get("ssl_exclude_verify_flags", ())
        added["ssl_exclude_verify_flags"] = [*excluded, ssl.VERIFY_X509_STRICT]
    return added


class _NamedConnection(SSLConnection):
    """Accepts a certificate for any of some names, of which a handshake can verify only one."""

    def __init__(self, *, names: list[str], **options: Any) -> None:
        """A pool's connections share `names`, in which the one that last matched comes first."""
        super().__init__(**options)
        self._names, self._name = names, names[0]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._name}

    async def _connect(self) -> None:
        mismatches = []
        for name in list(self._names):
            self._name = name
            try:
                await super()._connect()  # type: ignore[no-untyped-call]
            except ssl.SSLCertVerificationError as error:
                if error.verify_code not in _MISMATCHES:
                    raise
                mismatches.append(error)
            else:
                return self._names.sort(key=name.__ne__)
        raise mismatches[0]
