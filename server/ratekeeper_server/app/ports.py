"""Opens the service's sockets."""

import socket
from contextlib import ExitStack

from ratekeeper_server.rpc.listener import LISTEN_BACKLOG, widen_datagram_buffer
from ratekeeper_server.settings import Address


class CannotListen(Exception):
    """A port could not be opened."""


def listen(stack: ExitStack, name: str, address: Address, workers: int) -> list[socket.socket]:
    """Open a socket for each worker on one port. The kernel shares connections among them."""
    try:
        # Alone at first, or the port could be shared with another program by mistake.
        first = stack.enter_context(_bound(address, shared=False))
        if workers == 1:
            return [first]
        address = address_of(first)
        first.close()
        return [stack.enter_context(_bound(address, shared=True)) for _ in range(workers)]
    except OSError as error:
        message = f"cannot listen on {address} (--{name.lower()}): {error.strerror}"
        raise CannotListen(message) from None


def listen_by_udp(stack: ExitStack, beside: socket.socket) -> socket.socket:
    bound = stack.enter_context(socket.socket(beside.family, socket.SOCK_DGRAM))
    widen_datagram_buffer(bound)
    try:
        bound.bind(beside.getsockname())
    except OSError as error:
        raise CannotListen(
            f"cannot listen on {address_of(beside)} by UDP: {error.strerror}"
        ) from None
    return bound


def address_of(bound: socket.socket) -> Address:
    return Address(*bound.getsockname()[:2])


def _bound(address: Address, shared: bool) -> socket.socket:
    return socket.create_server(
        address,
        family=socket.AF_INET6 if ":" in address.host else socket.AF_INET,
        dualstack_ipv6=address.host == "::",
        reuse_port=shared,
        backlog=LISTEN_BACKLOG,
    )
