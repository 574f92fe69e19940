"""How the answer to a refused request is written in a rule file."""

import re
from typing import Annotated, Any, Final, Self

from pydantic import BeforeValidator, Field, model_validator

from ratekeeper_server.model import Response
from ratekeeper_server.rules.files.spec import BadKey, Count, Spec, Text
from ratekeeper_server.text import quoted

_TOKEN: Final = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_PRINTABLE: Final = re.compile(r"[ -~]*")
_FRAMING: Final = {
    "connection",
    "content-length",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
}
_MAX_BODY_BYTES: Final = 8000  # A body must fit one of HAProxy's frames.
_MAX_HEADER_BYTES: Final = 2000  # Gateways have small buffers for a limiter's headers.


class ResponseSpec(Spec):
    """What a refused request gets."""

    status: Count | None = None
    """From 300 to 599. The default is 429; 302 with `redirect`; 503 for a limit with `reserve`."""
    headers: dict[str, Text] = Field(default_factory=dict)
    body: Text = ""
    redirect: str = ""
    """The URL of a challenge page."""
    drop: bool = False
    """Close the connection without an answer, where the gateway can."""

    def _all_headers(self) -> list[tuple[str, str]]:
        headers = [(name, value.strip()) for name, value in self.headers.items()]
        return [*headers, ("Location", self.redirect.strip())] if self.redirect else headers

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.status is not None and not 300 <= self.status <= 599:
            raise BadKey("status", "`status` must be from 300 to 599, or gateways would let it in")
        if self.redirect and self.status not in (None, 301, 302, 303, 307, 308):
            raise BadKey("status", "with `redirect`, `status` must be 301, 302, 303, 307 or 308")
        if len(self.body.encode()) > _MAX_BODY_BYTES:
            raise BadKey(
                "body", f"`body` may have {_MAX_BODY_BYTES} bytes; use `redirect` for more"
            )
        headers = self._all_headers()
        for name, value in headers:
            if not _TOKEN.fullmatch(name) or name.lower() in _FRAMING:
                raise BadKey("headers", f"{quoted(name)} cannot be set as a header")
            if not _PRINTABLE.fullmatch(value):
                raise BadKey(
                    "headers", f"{quoted(name)} must be one line of ASCII; percent-encode it"
                )
        if sum(len(name) + len(value) for name, value in headers) > _MAX_HEADER_BYTES:
            raise BadKey("headers", f"the headers may have {_MAX_HEADER_BYTES} bytes at most")
        return self

    def compile(self, usual_status: int) -> Response:
        status = self.status or (302 if self.redirect else usual_status)
        return Response(status, tuple(self._all_headers()), self.body, self.drop)


def _short_forms(value: Any) -> Any:
    if isinstance(value, str) and value.isdecimal():
        return {"status": value}
    return {"drop": True} if value == "drop" else value


ResponseText = Annotated[
    ResponseSpec, BeforeValidator(_short_forms, json_schema_input_type=ResponseSpec | int | str)
]
