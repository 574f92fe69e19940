"""ShouldRateLimit as JSON over HTTP."""

import asyncio
import json
from base64 import b64encode
from math import inf
from typing import Any, Final

from google.protobuf import json_format
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from ratekeeper.v1.envoy_pb2 import RateLimitRequest, RateLimitResponse
from ratekeeper_server.frontends.envoy import EnvoyService
from ratekeeper_server.model import MAX_CHARGES, MAX_ENTRIES
from ratekeeper_server.rpc.server import MAX_MESSAGE, Status
from ratekeeper_server.rules.problems import printable

_MAX_OBJECTS: Final = 2 * MAX_ENTRIES + 3 * MAX_CHARGES + 1  # each counts again as an item


class _TooMany(Exception):
    pass


class _Caller:
    timeout = inf
    lease = ""

    def __init__(self) -> None:
        self.response: asyncio.Future[Response] = asyncio.get_running_loop().create_future()

    def reply(self, message: bytes) -> bool:
        reply = RateLimitResponse.FromString(message)
        if "lease" in reply.dynamic_metadata:
            self.lease = str(reply.dynamic_metadata["lease"])
        status = 200 if reply.overall_code == reply.OK else 429
        return self._answer(JSONResponse(json_format.MessageToDict(reply), status))

    def fail(self, status: Status, message: str) -> None:
        self._answer(
            PlainTextResponse(
                f"{printable(message)}\n", 503 if status is Status.UNAVAILABLE else 400
            )
        )

    def _answer(self, response: Response) -> bool:
        if self.response.done():
            return False
        self.response.set_result(response)
        return True


def _encode(body: bytes) -> bytes:
    objects = 0

    def text_as_bytes(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal objects
        objects += 1 + sum(len(each) for each in fields.values() if isinstance(each, list))
        if objects > _MAX_OBJECTS:
            raise _TooMany
        if not all(map(str.isascii, fields)):
            raise ValueError(f"unknown field among {list(fields)!a}")
        # Our message has bytes where Envoy's has text, and JSON spells bytes in base64.
        for name in fields.keys() & {"domain", "key", "value"}:
            if isinstance(fields[name], str):
                fields[name] = b64encode(fields[name].encode(errors="surrogatepass")).decode()
            elif fields[name] is not None:
                raise ValueError(f'"{name}" must be a string')
        return fields

    fields = json.loads(body.decode("utf-8-sig", "surrogateescape"), object_hook=text_as_bytes)
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    try:
        return json_format.ParseDict(fields, RateLimitRequest()).SerializeToString()
    except Exception as error:  # for odd values, it raises more kinds than ParseError
        raise ValueError(error) from None


async def should_rate_limit(service: EnvoyService, request: Request) -> Response:
    caller = _Caller()
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_MESSAGE:
                service.too_large(caller)
                break
        else:
            service.should_rate_limit(caller, _encode(bytes(body)))
    except _TooMany:
        service.too_large(caller, f"{MAX_CHARGES} descriptors or {MAX_ENTRIES} entries")
    except (ValueError, RecursionError, ClientDisconnect) as error:
        caller.fail(Status.INVALID_ARGUMENT, f"not a RateLimitRequest in JSON: {error!s:.300}")
    response = await caller.response
    if caller.lease and await request.is_disconnected():
        service.release(caller.lease)
    return response
