"""The page that a refused end user gets."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Protocol


def status_phrase(status: int) -> str:
    try:
        return HTTPStatus(status).phrase
    except ValueError:
        return "Refused"


class _Wanted(Protocol):
    @property
    def status(self) -> int: ...
    @property
    def body(self) -> str: ...
    @property
    def drop(self) -> bool: ...


def page(
    wanted: _Wanted, headers: Sequence[tuple[str, str]]
) -> tuple[int, list[tuple[str, str]], bytes]:
    """Return a refusal's status, headers and body."""
    body = "" if wanted.drop else wanted.body or f"{status_phrase(wanted.status)}\n"
    if not any(name.lower() == "content-type" for name, _ in headers):
        headers = [*headers, ("Content-Type", "text/plain; charset=utf-8")]
    return wanted.status, list(headers), body.encode()
