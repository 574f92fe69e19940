"""The admin port: the dashboard's files, and the JSON API that it and the commands use."""

import asyncio
import json
import mimetypes
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import Any, Final
from urllib.parse import urlsplit

from pydantic import BaseModel

from ratekeeper_server.control import Unavailable
from ratekeeper_server.control.accounts import (
    AccountChange,
    AccountImport,
    AccountPage,
    AccountRemoval,
    Accounts,
)
from ratekeeper_server.control.callers import Caller, NotFound
from ratekeeper_server.control.counters import Check, Counters, Reset
from ratekeeper_server.control.findings import explained
from ratekeeper_server.control.health import Examiner
from ratekeeper_server.control.override_removal import Removal
from ratekeeper_server.control.overrides import NewOverride, Overrides, Search
from ratekeeper_server.control.records import BadRecord, Import, Page, cause_of
from ratekeeper_server.control.rule_book import RuleBook
from ratekeeper_server.control.usage import UsagePage, Usages
from ratekeeper_server.rpc.http import MAX_REQUEST, Handler, Request, in_task
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.settings import is_loopback
from ratekeeper_server.text import suggest, text_of

# The page needs no token, since it holds no data and asks for one itself.
PUBLIC: Final = "", "static"

_HEADERS: Final = (
    ("Content-Security-Policy", "default-src 'self'; frame-ancestors 'none'; base-uri 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-store"),
)

_Operation = Callable[[object, str], Awaitable[dict[str, Any]]]


class _Since(BaseModel):
    since: float = 0


class _Search(BaseModel):
    search: str = ""
    domain: str | None = None


def _reading[M: BaseModel](
    kind: type[M], read: Callable[[M], Awaitable[dict[str, Any]]]
) -> _Operation:
    return lambda fields, by: read(kind.model_validate(fields))


def _changing[M: BaseModel](
    kind: type[M], change: Callable[[M, str], Awaitable[dict[str, Any]]]
) -> _Operation:
    return lambda fields, by: change(kind.model_validate(fields), by)


class Admin:
    """The routes of the admin port."""

    def __init__(
        self,
        book: RuleBook,
        examine: Callable[[], Awaitable[object]],
        examiner: Examiner,
        counters: Counters,
        overrides: Overrides,
        accounts: Accounts,
        usages: Usages,
        has_token: bool,
    ) -> None:
        self._findings, self._has_token = examine, has_token
        self._operations: dict[bytes, _Operation] = {
            b"overview": _reading(_Since, lambda asked: examiner.overview(asked.since)),
            b"rules": _reading(_Search, lambda asked: book.listed(asked.search, asked.domain)),
            b"doctor": lambda fields, by: self._examine(),
            b"check": _reading(Check, counters.check),
            b"inspect": _reading(Caller, counters.inspect),
            b"reset": _changing(Reset, counters.reset),
            b"override_list": _reading(Page, overrides.page),
            b"override_search": _reading(Search, overrides.search),
            b"override_set": _changing(NewOverride, overrides.set),
            b"override_import": _changing(Import, overrides.load),
            b"override_remove": _changing(Removal, overrides.remove),
            b"account_list": _reading(AccountPage, accounts.page),
            b"account_set": _changing(AccountChange, accounts.set),
            b"account_import": _changing(AccountImport, accounts.load),
            b"account_remove": _changing(AccountRemoval, accounts.remove),
            b"usage": _reading(UsagePage, usages.page),
        }
        self.routes: dict[str, Handler] = {
            "": lambda request: _send_file(request, "index.html"),
            "static": lambda request: _send_file(request, request.rest.decode("latin-1")),
            "api": in_task(self._call),
        }

    async def _call(self, request: Request) -> None:
        status, answer = await self._answer(request)
        headers = ("Content-Type", "application/json"), *_HEADERS
        request.respond(status, headers, await _encoded(answer))

    async def _answer(self, request: Request) -> tuple[int, dict[str, Any]]:
        if request.is_too_large:
            return 413, {"error": f"the request is larger than {MAX_REQUEST} bytes"}
        if objection := self._objection(request):
            return 403, {"error": objection}
        if request.rest not in self._operations:
            names = map(text_of, self._operations)
            return 404, {
                "error": f"there is no such operation; {suggest(text_of(request.rest), names)}"
            }
        try:
            return 200, await self._operations[request.rest](json.loads(request.body), request.peer)
        except BadRecord as error:
            return 400, {"error": cause_of(error.cause), "position": error.position}
        except json.JSONDecodeError as error:
            return 400, {"error": f"the body is not JSON: {error}"}
        except (ValueError, RecursionError) as error:
            return 404 if isinstance(error, NotFound) else 400, {"error": cause_of(error)}
        except TooLarge as what:
            return 400, {"error": f"the request has more than {what}"}
        except Unavailable as error:
            return 503, {"error": explained(error)}

    def _objection(self, request: Request) -> str:
        """Keeps out other sites' pages, which can reach us through the operator's browser."""
        headers = {name.lower(): value.decode("latin-1") for name, value in request.headers}
        # Another site can send JSON only after a preflight, which we never grant.
        kind = headers.get(b"content-type", "").partition(";")[0].strip().lower()
        if request.method != b"POST" or kind != "application/json":
            return "send a POST, with Content-Type: application/json"
        if headers.get(b"sec-fetch-site", "same-origin") != "same-origin":
            return "this request came from another site"
        try:
            host = urlsplit(f"//{headers.get(b'host', '')}").hostname or ""
        except ValueError:
            host = ""
        # A site can point its own name at 127.0.0.1, and so become our origin.
        if not self._has_token and not is_loopback(host):
            return "without --admin-token, use the address 127.0.0.1 or localhost"
        return ""

    async def _examine(self) -> dict[str, Any]:
        return {"findings": await self._findings()}


async def _encoded(answer: dict[str, Any]) -> bytes:
    """Encode an answer. The history may be megabytes, so decisions go on between its seconds."""
    encode = partial(json.dumps, default=list)
    if "seconds" not in answer:
        return encode(answer).encode()
    seconds = []
    for second in answer.pop("seconds"):
        seconds.append(encode(second))
        await asyncio.sleep(0)
    return f'{encode(answer)[:-1]}, "seconds": [{", ".join(seconds)}]}}'.encode()


def _send_file(request: Request, name: str) -> None:
    package = files("ratekeeper_server")
    for folder in package / "dashboard", package / "vendor" / "uplot":
        for file in folder.iterdir():
            if file.name == name:
                kind = f"{mimetypes.guess_type(name)[0] or 'text/plain'}; charset=utf-8"
                request.respond(200, [("Content-Type", kind), *_HEADERS], file.read_bytes())
                return
    request.respond_with_text(404, "not found\n")
