"""A TCP proxy that can lose or delay what passes through it, or be pointed elsewhere."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urlsplit


class FaultyProxy:
    def __init__(self, url: str, delay: float = 0) -> None:
        """Each round trip, and the opening of a connection, takes `delay` seconds longer."""
        self.url_behind = url  # New connections go here, and open ones stay where they are.
        self._delay = delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets: list[socket.socket] = []
        self.port: int = self._listener.getsockname()[1]
        self.url = f"{urlsplit(url).scheme}://127.0.0.1:{self.port}"
        self.replies_flow = threading.Event()  # clear it to hold replies back
        self.replies_flow.set()
        self.drop_next_reply = False  # and close that connection
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                target = urlsplit(self.url_behind)
                far = socket.create_connection((target.hostname, target.port))
                self._sockets += near, far
                for ends in (near, far, False), (far, near, True):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _read(self, source: socket.socket, is_reply: bool) -> Iterator[bytes]:
        if not is_reply:
            time.sleep(self._delay)
        while data := source.recv(65536):
            yield data

    def _copy(self, source: socket.socket, sink: socket.socket, is_reply: bool) -> None:
        with suppress(OSError):
            for data in self._read(source, is_reply):
                if is_reply and self.drop_next_reply:
                    self.drop_next_reply = False
                    break
                if is_reply:
                    self.replies_flow.wait()
                    time.sleep(self._delay)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.replies_flow.set()
        for each in [self._listener, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
