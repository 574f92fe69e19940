"""Steady visits of every kind, which keep coming however slow the replies are."""

import asyncio
import threading
from contextlib import closing, suppress
from itertools import count
from random import Random
from time import monotonic

from chaos.sites.plan import DENIED_ADDRESS, KINDS, Visit, target

_ROUNDS_A_SECOND = 30  # A round has one visit of each kind.
_PATIENCE = 40.0  # This is longer than any gateway waits for a check.
# Users come and go, so that some are running over their limit whenever the fault strikes.
_USERS_AT_ONCE = 3
_ROUNDS_PER_USER = 8
_ONE_USER = "export", "generate", "spent"


async def visit(port: int, id: str, kind: str, user: str) -> Visit:
    """Send one request, on a connection of its own."""
    sent, status = monotonic(), 0
    source = DENIED_ADDRESS if kind == "denied" else "127.0.0.1"
    head = f"GET {target(kind, user)} HTTP/1.1", "Host: shop", f"X-Visit: {id}", "Connection: close"
    with suppress(OSError, IndexError):  # A timeout is an OSError, and a hang-up has no status.
        async with asyncio.timeout(_PATIENCE):
            reader, writer = await asyncio.open_connection(
                "127.0.0.1", port, local_addr=(source, 0)
            )
            with closing(writer):
                writer.write("\r\n".join([*head, "", ""]).encode())
                status = int((await reader.read()).split()[1])
    return Visit(id, kind, user, sent, monotonic(), status)


class Visitors:
    """Visits a site from a thread. Every user's name begins with `name`, which is also a user."""

    def __init__(self, port: int, name: str) -> None:
        self.visits: list[Visit] = []
        self._port, self._name = port, name
        self._unanswered: dict[str, float] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))
        self._thread.start()

    async def _run(self) -> None:
        random = Random(0)
        async with asyncio.TaskGroup() as tasks:
            for number in count():
                if self._stopping.is_set():
                    return
                # The order varies, or a balancer would give each kind to one instance only.
                for kind in random.sample(KINDS, len(KINDS)):
                    turn = number // _ROUNDS_PER_USER + random.randrange(_USERS_AT_ONCE)
                    user = self._name if kind in _ONE_USER else f"{self._name}-{turn}"
                    tasks.create_task(self._visit(f"{self._name}-{kind}-{number}", kind, user))
                    await asyncio.sleep(1 / _ROUNDS_A_SECOND / len(KINDS))

    async def _visit(self, id: str, kind: str, user: str) -> None:
        self._unanswered[id] = monotonic()
        self.visits.append(await visit(self._port, id, kind, user))
        del self._unanswered[id]

    def is_waiting_since(self, moment: float) -> bool:
        """Return whether a visit that was sent before that moment still has no reply."""
        return any(sent < moment for sent in list(self._unanswered.values()))

    def stop(self) -> None:
        """Send no more visits, and wait for the replies."""
        self._stopping.set()
        self._thread.join()
