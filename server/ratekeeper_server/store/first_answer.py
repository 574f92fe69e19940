"""Asks servers that should all know the same, so that a silent one holds nobody up for long."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from redis import exceptions

from ratekeeper_server.store.handshake import WrongSetUp
from ratekeeper_server.store.url import Node

HEAD_START: Final = 0.2  # After this the next server is asked too, but the first may still answer.
_REFUSALS: Final = WrongSetUp, exceptions.AuthenticationError, exceptions.NoPermissionError


async def first_answer[T](
    nodes: list[Node], ask: Callable[[Node], Awaitable[T | None]]
) -> T | None:
    """Return the first answer that is not None, and move its node to the front of the list.

    If there is none and some node has refused us, that error is raised, since it says what to fix.
    """
    refusals: list[Exception] = []

    async def answer_of(node: Node) -> T | None:
        try:
            return await ask(node)
        except _REFUSALS as error:
            refusals.append(error)
        except exceptions.RedisError, OSError:
            pass
        return None

    unasked = list(nodes)
    asked: dict[asyncio.Task[T | None], Node] = {}
    try:
        while unasked or asked:
            if unasked:
                asked[asyncio.create_task(answer_of(unasked[0]))] = unasked[0]
                del unasked[0]
            done, _ = await asyncio.wait(
                asked, timeout=HEAD_START if unasked else None, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                node = asked.pop(task)
                if (answer := task.result()) is not None:
                    nodes.sort(key=node.__ne__)
                    return answer
    finally:
        for task in asked:
            task.cancel()
    if refusals:
        raise refusals[0]
    return None
