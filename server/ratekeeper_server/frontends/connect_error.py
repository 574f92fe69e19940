"""How the Connect protocol answers a call that has failed."""

import json
from typing import Final

from ratekeeper_server.rpc.grpc_method import Status
from ratekeeper_server.rpc.http import Headers, Request
from ratekeeper_server.text import printable

JSON_TYPE: Final = ("Content-Type", "application/json")
_ANSWERED: Final = ("Trailer-Ratekeeper-Answered", "1")
_HTTP_STATUS: Final = {
    Status.INVALID_ARGUMENT: 400,
    Status.UNAUTHENTICATED: 401,
    Status.NOT_FOUND: 404,
    Status.RESOURCE_EXHAUSTED: 429,
    Status.UNIMPLEMENTED: 501,
    Status.UNAVAILABLE: 503,
    Status.DEADLINE_EXCEEDED: 504,
}


class ConnectError(Exception):
    """A Connect error. The protocol has its own HTTP status for some that come before a call."""

    def __init__(
        self, status: Status, message: str, http_status: int = 0, headers: Headers = ()
    ) -> None:
        self._fields = {"code": status.name.lower(), "message": printable(message[:500])}
        self._http_status = http_status or _HTTP_STATUS.get(status, 500)
        self._headers = headers

    def send(self, request: Request) -> None:
        request.respond(
            self._http_status, (JSON_TYPE, _ANSWERED, *self._headers), dump(self._fields)
        )


def dump(fields: object) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()
