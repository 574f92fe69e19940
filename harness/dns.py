"""A name server that caches its answer, as the one in a Kubernetes cluster does."""

import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from socketserver import BaseRequestHandler, UDPServer


@contextmanager
def caching_name_server(addresses: Callable[[], Sequence[str]], seconds: int) -> Iterator[int]:
    """Answer every query with the IPv4 `addresses` of up to `seconds` ago. Gives the UDP port."""
    cached: Sequence[str] = ()
    expires_at = 0.0

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            nonlocal cached, expires_at
            if time.monotonic() >= expires_at:
                cached, expires_at = addresses(), time.monotonic() + seconds
            query, channel = self.request
            reply = _reply(query, cached, int(expires_at - time.monotonic()))
            channel.sendto(reply, self.client_address)

    with UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def _reply(query: bytes, addresses: Sequence[str], ttl: int) -> bytes:
    # The question follows the 12 bytes of the header: a name that ends in 0, its type and class.
    question = query[12 : query.index(0, 12) + 5]
    header = query[:2] + struct.pack("!5H", 0x8180, 1, len(addresses), 0, 0)
    record = struct.pack("!3HIH", 0xC00C, 1, 1, ttl, 4)  # 0xC00C points at the question's name.
    return header + question + b"".join(record + socket.inet_aton(each) for each in addresses)
