"""Shapes the responses that FastAPI makes from exceptions, with no set-up by the application.

A dependency cannot answer a request, nor add headers to an error's response. So the first one to
run extends the table of handlers that Starlette puts in the scope.
"""

from collections.abc import Callable, MutableMapping
from inspect import iscoroutinefunction
from typing import Any, Final

from fastapi import HTTPException, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.requests import HTTPConnection
from starlette.exceptions import HTTPException as StarletteHTTPException

from ratekeeper._cors import exposing
from ratekeeper._scope import Scope, with_limit_headers
from ratekeeper._types import Decision
from ratekeeper._web import refusal_page

# If no middleware sets the headers, the scope has the request's decisions under this key.
UNSHOWN: Final = "ratekeeper.unshown"


class WrittenRefusal(HTTPException):
    """A refusal whose rule says what its body is."""

    response: Response


def refusal_error(decision: Decision, has_origin: bool) -> HTTPException:
    """Return what to raise. Unless the rule has a body, the application words it as any error."""
    status, headers, body = refusal_page(decision)
    exposed = dict(exposing(name for name, _ in headers)) if has_origin else {}
    wanted, detail = decision.response, body.decode().strip()
    has_type = wanted and any(name.lower() == "content-type" for name, _ in wanted.headers)
    if not (wanted and (wanted.body or wanted.drop or has_type)):
        return HTTPException(status, detail, decision.headers() | exposed)
    error = WrittenRefusal(status, detail, decision.headers() | exposed)
    error.response = Response(body, status, dict(headers) | exposed)
    return error


def status_of(error: Exception) -> int:
    if isinstance(error, StarletteHTTPException):
        return error.status_code
    return 422 if isinstance(error, RequestValidationError) else 500


def extend_handlers(scope: Scope) -> None:
    """Make the application's handlers show the limits, and send a written refusal as it is."""
    tables = scope.get("starlette.exception_handlers")
    if not tables or WrittenRefusal in tables[0]:
        return
    for table in tables:
        table.update({key: _showing_limits(handler) for key, handler in table.items()})
    tables[0][WrittenRefusal] = _as_written


async def _as_written(request: HTTPConnection, error: WrittenRefusal) -> Response:
    return error.response


def _showing_limits(handler: Any) -> Callable[[HTTPConnection, Exception], Any]:
    is_async = iscoroutinefunction(handler)

    async def handle(request: HTTPConnection, error: Exception) -> Any:
        call = handler(request, error) if is_async else run_in_threadpool(handler, request, error)
        response = await call
        if hasattr(response, "__await__"):  # The handler is an object with an async `__call__`.
            response = await response
        decisions = request.scope.get(UNSHOWN)
        if response is None or not decisions:
            return response

        # Neither the error nor the response is changed, since other requests may share them.
        async def respond(scope: Scope, receive: Any, send: Any) -> None:
            async def send_on(message: MutableMapping[str, Any]) -> None:
                if "status" in message:
                    headers = with_limit_headers(list(message.get("headers", ())), decisions)
                    message = {**message, "headers": headers}
                await send(message)

            await response(scope, receive, send_on)

        return respond

    return handle
