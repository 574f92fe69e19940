"""Who may call: TLS whose certificates can be renewed, and a bearer token."""

import hmac
import logging
import ssl
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Final

from ratekeeper_server.changes import fingerprint
from ratekeeper_server.notices import notice

log = logging.getLogger(__name__)

# A gateway passes on its end user's Authorization, so it needs a header of its own.
_TOKEN_HEADERS: Final = {b"authorization": b"bearer ", b"ratekeeper-token": b""}


class BadCertificate(Exception):
    """The TLS files cannot be used."""


class Certificates:
    """Each handshake uses the files as they are then, or else the last good ones."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        """Raises BadCertificate."""
        self.cert, self.key, self.client_ca = cert, key, client_ca
        self._seen = self._fingerprint()
        self.contexts = self._load_all()

    def _load_all(self) -> dict[str, ssl.SSLContext]:
        return {protocol: self._load(protocol) for protocol in ("h2", "http/1.1")}

    def _choose(self, protocol: str, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if self._seen != (seen := self._fingerprint()):
            self._seen = seen
            try:
                self.contexts = self._load_all()
                log.info("loaded the renewed certificate")
            except BadCertificate as error:
                log.error("the old certificate stays: %s", error)
        connection.context = self.contexts[protocol]

    def _fingerprint(self) -> object:
        return [fingerprint(path) for path in (self.cert, self.key, self.client_ca) if path]

    def _load(self, protocol: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.sni_callback = partial(self._choose, protocol)
        # A resumed session would get past a CA that has since been replaced.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET
        what = f"{self.cert} and {self.key} must be a PEM certificate and its unencrypted key"
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.client_ca:
                what = f"{self.client_ca} must hold PEM certificates"
                context.load_verify_locations(self.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise BadCertificate(f"{what}: {error}") from None
        return context


def note_bad_token() -> None:
    """Tell the operator, since a gateway takes the error for an outage and lets its request in."""
    notice("calls come without the right token, and get no verdict; give the caller our --token")


def find_token(token: bytes, headers: Sequence[tuple[bytes, bytes]]) -> int | None:
    """Return the position of the header that has the token, if any has."""
    for position, (name, value) in enumerate(headers):
        scheme = _TOKEN_HEADERS.get(name.lower())
        if (
            scheme is not None
            and value[: len(scheme)].lower() == scheme
            and hmac.compare_digest(value[len(scheme) :].strip(), token)
        ):
            return position
    return None
