"""What the servers share: accepting connections, and stopping without failing a call."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, listener: "Listener[Any]") -> None:
        self._listener = listener

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._listener.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connections.discard(self)

    # A caller that does not read its replies gets no more work done.
    def pause_writing(self) -> None:
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.transport.resume_reading()

    def drain(self) -> None:
        """Finish the open calls, and then close."""
        raise NotImplementedError

    def abort(self) -> None:
        self.transport.abort()
        self.connection_lost(None)


C = TypeVar("C", bound=Connection)


class Listener(Generic[C]):
    def __init__(self, new_connection: Callable[[], C]) -> None:
        self.connections: set[C] = set()
        self.loop = asyncio.get_running_loop()
        self._new_connection = new_connection

    async def start(self, bound: socket.socket) -> None:
        self._server = await self.loop.create_server(self._new_connection, sock=bound, backlog=1024)

    async def stop(self, grace: float) -> None:
        """Stop listening, and give open calls `grace` seconds to end."""
        self._server.close()
        for connection in list(self.connections):
            connection.drain()
        give_up_at = self.loop.time() + grace
        while self.connections and self.loop.time() < give_up_at:
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.abort()
