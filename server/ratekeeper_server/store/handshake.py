"""Finds out whether a server will do, and whether it has shards behind its one address."""

import re
from contextlib import suppress
from typing import Any, Final

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from ratekeeper_server.store.link import is_cross_slot
from ratekeeper_server.store.script import SOURCE, Command, Script

OLDEST: Final = 7
_NEEDS: Final = f"Ratekeeper needs Redis {OLDEST} or later, or Valkey"
# Redis gives each outage a code of its own, such as BUSY or OOM. A proxy may report one as a plain
# ERR, so such an error must also be about scripts before it stops a start.
_ABOUT_SCRIPTS: Final = re.compile(r"script|lua|eval|shebang|compil|unknown command", re.I)
_OUTAGE: Final = re.compile(r"read.?only|\boom\b|memory|busy|timed? ?out|try again", re.I)


class WrongSetUp(exceptions.RedisError):
    """Waiting will not help. As one of redis-py's errors, this passes through it unchanged."""


async def _ask(connection: AbstractConnection, *command: str | bytes) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def check_server(connection: AbstractConnection) -> str:
    """Return the server's mode, such as `cluster`. Raises WrongSetUp if it will not do."""
    try:
        fields = await _ask(connection, "HELLO", "2")
    except exceptions.ResponseError as error:
        if "unknown command" not in str(error):
            raise
        raise WrongSetUp(f"this server is older than Redis 6; {_NEEDS}") from None
    hello = dict(zip(fields[::2], fields[1::2], strict=True))
    version, mode = hello[b"version"].decode(), hello.get(b"mode", b"standalone").decode()
    if int(version.split(".")[0]) < OLDEST:
        raise WrongSetUp(f"this server is Redis {version}; {_NEEDS}")
    if mode == "sentinel":
        raise WrongSetUp("this server is a sentinel; use redis+sentinel://HOST:PORT/NAME")
    return str(mode)


async def load_script(connection: AbstractConnection, probe: Command) -> None:
    """Load the script and see it run. Raises WrongSetUp if this server never could."""
    try:
        await _ask(connection, "SCRIPT", "LOAD", SOURCE)
        with suppress(exceptions.AskError, exceptions.TryAgainError):  # MovedError is an AskError.
            await _ask(connection, *probe)
    except exceptions.ResponseError as error:
        text = str(error)
        is_plain = error.status_code in (None, "ERR")
        if is_plain and _ABOUT_SCRIPTS.search(text) and not _OUTAGE.search(text):
            message = f"this server cannot run Ratekeeper's Lua script ({text[:200]}); {_NEEDS}"
            raise WrongSetUp(message) from None
        raise


def empty_call(script: Script, tags: int) -> Command:
    """Return a script call that does nothing, with a key in each of the first so many hash tags.

    Its shebang makes a replica refuse it.
    """
    keys = [script.probe(tag)[3] for tag in range(tags)]
    return (b"EVAL", b"#!lua\nreturn 1", b"%d" % tags, *keys)


async def has_shards(connection: AbstractConnection, call: Command) -> bool:
    """Return whether the server refuses a call because its keys have several hash tags."""
    try:
        await _ask(connection, *call)
    except exceptions.ResponseError as error:  # Any other fault shows when the script is loaded.
        return is_cross_slot(f"{error.status_code} {error}")
    return False
