"""What the servers share: accepting connections, bounding what they hold, and ending them."""

import asyncio
import logging
import random
import socket
import ssl
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, Final, cast

log = logging.getLogger(__name__)

MAX_CONNECTIONS: Final = 10_000  # Past this many, those that are not in use are closed.
LISTEN_BACKLOG: Final = 65_535  # The kernel lowers this to net.core.somaxconn.
DATAGRAM_BUFFER: Final = 4 << 20  # The kernel lowers this to net.core.rmem_max.
ACCEPTS_PER_TURN: Final = 512
ACCEPT_PAUSE_SECONDS: Final = 0.1
FIRST_CALL_SECONDS: Final = 2  # A connection that is younger may not have been read yet.
_EVICTION_SEARCH: Final = 8  # This many connections are looked at to make room for a new one.
MAX_HELD: Final = 64 << 20  # This bounds the unfinished input and unread replies of a port.
BULKY: Final = 32 << 10  # Callers with more unfinished input than this take turns.
HANDSHAKE_SECONDS: Final = 10
AGE_GRACE_SECONDS: Final = 60


def widen_datagram_buffer(bound: socket.socket) -> None:
    """Ask for room for a burst of datagrams, since the kernel drops those that do not fit."""
    with suppress(OSError):  # Linux lowers the size, but other systems refuse it.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, DATAGRAM_BUFFER)


class Connection(asyncio.Protocol):
    """One caller's connection, whatever its protocol."""

    transport: asyncio.Transport

    def __init__(self, listener: Listener[Any]) -> None:
        self._listener = listener
        self._ageing: asyncio.TimerHandle | None = None
        self.has_called = False
        self.held = 0
        self.is_deaf = False

    @property
    def is_busy(self) -> bool:
        """Whether closing the connection would fail a call that its caller cannot send again."""
        return False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        listener = self._listener
        if len(listener.connections) >= MAX_CONNECTIONS:
            listener.make_room()
        listener.connections[self] = None
        listener.newcomers[self] = listener.loop.time()
        if listener.max_age:
            # Spread out, so that connections made together do not all return together.
            age = listener.max_age * random.uniform(0.9, 1.1)
            self._ageing = listener.loop.call_later(age, self._grow_old)

    def _grow_old(self) -> None:
        self._ageing = self._listener.loop.call_later(AGE_GRACE_SECONDS, self.abort)
        self.retire()

    def eof_received(self) -> None:
        """Give the caller up now, since the loop reports the loss only in its next turn.

        An answer in between would count as heard, and the slots of its lease would stay taken.
        """
        if not self.transport.get_write_buffer_size():
            self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connections.pop(self, None)
        self._listener.newcomers.pop(self, None)
        self._listener.held -= self.held
        self.held = 0
        if self._ageing:
            self._ageing.cancel()

    def hold(self, size: int) -> None:
        """State how much memory this caller is tying up. Past the budget, the greediest goes."""
        listener = self._listener
        if self in listener.connections:
            listener.held += size - self.held
            self.held = size
            while listener.held > MAX_HELD:
                max(listener.connections, key=attrgetter("held")).abort()

    def wait_for_turn(self) -> None:
        """Reading many large messages in one turn of the loop would stall every other caller."""
        listener = self._listener
        if not self.transport.is_closing():
            self.transport.pause_reading()
            if not listener.bulky:
                listener.loop.call_soon(listener.give_turn)
            listener.bulky.append(self)

    # A caller that does not read its replies gets no more work done.
    def pause_writing(self) -> None:
        self.is_deaf = True
        self.transport.pause_reading()

    def resume_writing(self) -> None:
        self.is_deaf = False
        self.transport.resume_reading()

    def retire(self) -> None:
        """Ask the caller to use a new connection, without failing a call."""
        self.drain()

    def drain(self) -> None:
        """Finish the open calls, and then close."""
        raise NotImplementedError

    def abort(self) -> None:
        self.transport.abort()
        self.connection_lost(None)


class Listener[C: Connection]:
    """Accepts connections on one port, and bounds their number and memory."""

    def __init__(self, new_connection: Callable[[], C], max_age: float = 0) -> None:
        # The connection that is next to be evicted comes first.
        self.connections: OrderedDict[C, None] = OrderedDict()
        # The connections that may not have called yet, oldest first, and when each was made.
        self.newcomers: OrderedDict[C, float] = OrderedDict()
        self.held = 0
        self.loop = asyncio.get_running_loop()
        self.max_age = max_age
        self._new_connection = new_connection
        self.bulky: deque[Connection] = deque()
        self._socket: socket.socket | None = None
        self._tls: ssl.SSLContext | None = None
        self._opening: set[asyncio.Task[None]] = set()
        self._has_warned = False

    def make_room(self) -> None:
        """Close connections that have never called, or else idle ones, to keep to the limit.

        A busy connection stays even past the limit, because a gateway lets a request in when its
        check is cut off. The limit on open files bounds those.
        """
        while len(self.connections) >= MAX_CONNECTIONS and (unused := self._least_needed()):
            unused.abort()

    def _least_needed(self) -> C | None:
        while self.newcomers:
            oldest, made_at = next(iter(self.newcomers.items()))
            if not oldest.has_called:
                return oldest if self.loop.time() > made_at + FIRST_CALL_SECONDS else None
            del self.newcomers[oldest]
        for _ in range(_EVICTION_SEARCH):
            oldest = next(iter(self.connections))
            if not oldest.is_busy:
                return oldest
            self.connections.move_to_end(oldest)
        return None

    def give_turn(self) -> None:
        connection = self.bulky.popleft()
        if not (connection.is_deaf or connection.transport.is_closing()):
            connection.transport.resume_reading()
        if self.bulky:
            self.loop.call_soon(self.give_turn)

    async def start(self, bound: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        """Serve the callers of a socket that is already listening."""
        self._socket, self._tls = bound, tls
        bound.setblocking(False)
        self._watch_socket()

    def _watch_socket(self) -> None:
        if self._socket:
            self.loop.add_reader(self._socket.fileno(), self._accept, self._socket)

    def _accept(self, bound: socket.socket) -> None:
        """Take the waiting connections, many at a time.

        The loop's own server takes one in each turn. Under load a turn is long, so a gateway's
        new connections would time out in the queue, and their requests would go unchecked.
        """
        for _ in range(ACCEPTS_PER_TURN):
            try:
                accepted, _ = bound.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue  # That caller has already left.
            except OSError as error:
                return self._pause_accepting(bound, error)
            task = self.loop.create_task(self._open(accepted))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    def _pause_accepting(self, bound: socket.socket, error: OSError) -> None:
        """Leave callers in the kernel's queue until there are files for them again."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("new connections have to wait: %s", error.strerror)
        for _ in range(ACCEPTS_PER_TURN):
            if not (self.connections and (unused := self._least_needed())):
                break
            unused.abort()
        self.loop.remove_reader(bound.fileno())
        self.loop.call_later(ACCEPT_PAUSE_SECONDS, self._watch_socket)

    async def _open(self, accepted: socket.socket) -> None:
        with suppress(OSError):  # The caller has left, or has failed the TLS handshake.
            await self.loop.connect_accepted_socket(
                self._new_connection,
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=HANDSHAKE_SECONDS if self._tls else None,
            )

    async def stop(self, grace: float) -> None:
        """Stop listening, and give open calls `grace` seconds to end."""
        if bound := self._socket:
            self._socket = None
            self._accept(bound)  # Closing the socket would reset those that are in its queue.
            self.loop.remove_reader(bound.fileno())
            bound.close()
        give_up_at = self.loop.time() + grace
        asked: set[C] = set()
        while True:
            await asyncio.sleep(0.01)  # Some connections may have been accepted, and not yet made.
            if not self.connections or self.loop.time() > give_up_at:
                break
            for connection in self.connections.keys() - asked:
                asked.add(connection)
                connection.drain()
        for connection in list(self.connections):
            connection.abort()
