"""Addresses as numbers, and sets of networks that cost the same to search whatever their size."""

import heapq
import re
from bisect import bisect_right
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from socket import AF_INET, AF_INET6, inet_pton
from typing import Final

from ratekeeper_server.text import quoted

type Network = tuple[int, int]
"""Its first address, and the one after its last."""

# IPv4 lies above all of IPv6, and above that lies the address of a client that has none.
IPV4: Final = 1 << 128
UNKNOWN: Final = IPV4 + (1 << 32)
EVERYONE: Final = 0, UNKNOWN + 1

_MAPPED: Final = 0xFFFF
_DECORATED: Final = re.compile(r"\[([^\]%]+)(?:%[^\]]*)?\](?::\d*)?|([0-9.]+):\d*|([^%]+)%.*")
_PADDED: Final = re.compile(r"\d{1,3}(\.\d{1,3}){3}", re.ASCII)


def _plain_address(text: str) -> int:
    try:
        if ":" not in text:
            return IPV4 + int.from_bytes(inet_pton(AF_INET, text))
        number = int.from_bytes(inet_pton(AF_INET6, text))
    except OSError, ValueError:
        return UNKNOWN
    return IPV4 + (number & 0xFFFFFFFF) if number >> 32 == _MAPPED else number


def address(raw: bytes) -> int:
    """Read an address, to which a proxy may have added a port, brackets, a zone or zeros."""
    text = raw.decode("latin-1")
    number = _plain_address(text)
    if number != UNKNOWN or len(text) > 100:
        return number
    text = text.strip().strip('"')
    if found := _DECORATED.fullmatch(text):
        text = found[1] or found[2] or found[3]
    if _PADDED.fullmatch(text):
        text = ".".join(str(int(part)) for part in text.split("."))
    return _plain_address(text)


def address_text(number: int) -> str:
    return str(IPv4Address(number - IPV4) if number >= IPV4 else IPv6Address(number))


def network(text: str) -> Network:
    """Read an address, a CIDR (whose host bits are ignored) or `all`. Raises ValueError."""
    text = text.strip()
    if text.lower() in ("all", "*"):
        return EVERYONE
    first, slash, prefix = text.partition("/")
    number = _plain_address(first)
    width = 128 if ":" in first else 32
    if number == UNKNOWN:
        raise ValueError(
            f"{quoted(text)} is not an address, a network such as 10.0.0.0/8, or `all`"
        )
    if slash and not (prefix.isdecimal() and len(prefix) < 4 and int(prefix) <= width):
        raise ValueError(f"{quoted(text)} needs a prefix length from 0 to {width}")
    size = 1 << (width - int(prefix)) if slash else 1
    if number >= IPV4 and size > 1 << 32:
        raise ValueError(f"{quoted(text)} is wider than IPv4; write it as an IPv4 network")
    return number - number % size, number - number % size + size


class Networks[T]:
    """Cut into ranges that do not overlap, each with the items of the networks that cover it."""

    def __init__(self, networks: Iterable[tuple[Network, T]]) -> None:
        self._starts = [0]
        self._items: list[tuple[T, ...]] = [()]
        listed = list(networks)

        def outer_first(each: tuple[Network, T]) -> tuple[int, int]:
            return each[0][0], -each[0][1]

        # One large sort would hold the interpreter, and with it every call, during a reload.
        runs = [
            sorted(listed[at : at + 1000], key=outer_first) for at in range(0, len(listed), 1000)
        ]
        # Two networks are either apart, or one holds the other.
        around: list[tuple[int, tuple[T, ...]]] = [(EVERYONE[1] + 1, ())]
        shared: dict[tuple[T, ...], tuple[T, ...]] = {}
        for (start, end), item in heapq.merge(*runs, key=outer_first):
            self._leave(around, start)
            items = around[-1][1]
            if item not in items:
                items = shared.setdefault((*items, item), (*items, item))
                around.append((end, items))
                self._mark(start, items)
        self._leave(around, EVERYONE[1])

    def _leave(self, around: list[tuple[int, tuple[T, ...]]], up_to: int) -> None:
        while around[-1][0] <= up_to:
            self._mark(around.pop()[0], around[-1][1])

    def _mark(self, start: int, items: tuple[T, ...]) -> None:
        if self._starts[-1] == start:
            self._items[-1] = items
        else:
            self._starts.append(start)
            self._items.append(items)

    def covering(self, number: int) -> tuple[T, ...]:
        return self._items[bisect_right(self._starts, number) - 1]
