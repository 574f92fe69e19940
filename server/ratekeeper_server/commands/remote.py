"""Calls a running server's admin port."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any, Final
lazy from http.client import HTTPConnection, HTTPException, HTTPSConnection

import click

from ratekeeper_server.commands.arguments import ADMIN, json_option, option, parse_pairs
from ratekeeper_server.settings import parse_token
from ratekeeper_server.text import printable

EXIT_CODES: Final = "2 for a mistake in the request, and 3 if the server or Redis gives no answer"
USUAL_EXITS: Final = f"Exits with 0, or with {EXIT_CODES}."


class Mistake(click.ClickException):
    """The server found a mistake in the command."""

    exit_code = 2
    position: int | None = None  # In an import, this is the place of the bad record.


class TooMuch(Mistake):
    """The request is larger than the server takes."""


class NoAnswer(click.ClickException):
    """The server or Redis gave no answer."""

    exit_code = 3


@dataclass
class Remote:
    """Calls a running instance's admin port."""

    address: str
    token: str

    def call(self, operation: str, **fields: Any) -> Any:
        kind = HTTPSConnection if self.address.startswith("https://") else HTTPConnection
        body = json.dumps({key: value for key, value in fields.items() if value is not None})
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.token}"}
        try:
            connection = kind(self.address.split("://")[-1].rstrip("/"), timeout=60)
            connection.request("POST", f"/api/{operation}", body, headers)
            with connection.getresponse() as response:
                if response.status == 401:
                    raise Mistake("the server needs its token: set RATEKEEPER_ADMIN_TOKEN")
                answer = json.load(response)
        except (OSError, HTTPException, ValueError) as error:
            hint = "is it running, and is that its --admin address?"
            raise NoAnswer(printable(f"no answer from {self.address} ({error}); {hint}")) from None
        if response.status == 503:
            raise NoAnswer(printable(answer["error"]))
        if response.status != 200:
            mistake = (TooMuch if response.status == 413 else Mistake)(printable(answer["error"]))
            mistake.position = answer.get("position")
            raise mistake
        return answer

    def listed(self, operation: str, key: str, **fields: Any) -> list[dict[str, Any]]:
        """Return the records on every page of a listing, each once: a scan may repeat some."""
        found: dict[str, dict[str, Any]] = {}
        cursor = 0
        while True:
            page = self.call(operation, cursor=cursor, **fields)
            found |= {each["id"]: each for each in page[key]}
            if not (cursor := page["cursor"]):
                return list(found.values())


def asks_server(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that name a server, and passes that as `remote`."""

    @option("--admin", metavar="HOST:PORT", default=ADMIN, help="The server's admin port.")
    @option("--admin-token", type=parse_token, metavar="TEXT", default="", help="Its token.")
    @json_option
    @wraps(command)
    def with_remote(admin: str, admin_token: str, **others: Any) -> None:
        command(remote=Remote(admin, admin_token), **others)

    return with_remote


def attributes_of(words: Iterable[str]) -> list[tuple[str, str]]:
    return [(os.fsdecode(key), os.fsdecode(value)) for key, value in parse_pairs(words)]
