"""Callers that misbehave on every port of one instance, while the others go on."""

import socket
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing import get_context
from random import Random
from time import monotonic, sleep

from chaos.load import DOMAIN, request
from chaos.trial import Trial
from harness import wire
from ratekeeper_server.rpc.grpc import MAX_BUFFERED
from ratekeeper_server.rpc.listener import MAX_HELD

_MESSAGE = wire.grpc_message(request([("noise", "1")]).SerializeToString())
_FORWARDED = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Uri": "/"}
_GET = wire.http_request(f"/check/{DOMAIN}", _FORWARDED)
_NOTICE = wire.spop_notice({b"domain": DOMAIN.encode(), b"noise": b"1"})
_VALID = {
    "grpc": wire.PREFACE + wire.grpc_call(1, _MESSAGE),
    "http": _GET,
    "spoe": wire.SPOP_HELLO + _NOTICE,
}
_NEARLY_TOO_LARGE = 1_000_000
# The server's budgets for its three ports, and half as much again for the allocator.
_ALLOWED_GROWTH = (3 * MAX_HELD + MAX_BUFFERED) * 3 // 2


@dataclass
class _Misuser:
    """Sends its parts, one a turn. It never reads, and closes only when the scenario ends."""

    port: str
    parts: Iterable[bytes]
    half_closes: bool = False


def _slow() -> Iterator[_Misuser]:
    for _ in range(100):
        for port, data in _VALID.items():
            yield _Misuser(port, [data[at : at + 1] for at in range(len(data))])


def _unfinished() -> Iterator[_Misuser]:
    """Each port gets about four times its budget."""
    filler, length = bytes(_NEARLY_TOO_LARGE), _NEARLY_TOO_LARGE + 1
    starts = {
        "grpc": wire.PREFACE + wire.grpc_call(1, b"\0" + length.to_bytes(4) + filler, ends=False),
        "http": wire.http_request("/json", {"Content-Length": str(length)}, "POST") + filler,
        "spoe": wire.SPOP_HELLO + length.to_bytes(4) + filler,
    }
    for _ in range(250):
        for port, data in starts.items():
            yield _Misuser(port, [data])


def _calls(first_stream: int, after: Callable[[int], bytes] = lambda stream: b"") -> bytes:
    streams = range(first_stream, first_stream + 200, 2)
    return b"".join(wire.grpc_call(stream, _MESSAGE) + after(stream) for stream in streams)


def _endless(first: bytes, rest: Callable[[int], bytes]) -> Iterator[bytes]:
    yield first
    yield from map(rest, count(1, 200))


def _deaf() -> Iterator[_Misuser]:
    for _ in range(4):
        yield _Misuser("grpc", _endless(wire.PREFACE, _calls))
        yield _Misuser("http", _endless(b"", lambda _: _GET * 50))
        yield _Misuser("spoe", _endless(wire.SPOP_HELLO, lambda _: _NOTICE * 100))


def _half_closed() -> Iterator[_Misuser]:
    for _ in range(50):
        for port, data in _VALID.items():
            yield _Misuser(port, [data], half_closes=True)
            yield _Misuser(port, [data[:-3]], half_closes=True)


def _resets() -> Iterator[_Misuser]:
    def cancel(stream: int) -> bytes:
        return wire.frame(wire.RESET, 0, stream, (8).to_bytes(4))

    for _ in range(8):
        yield _Misuser("grpc", _endless(wire.PREFACE, lambda first: _calls(first, cancel)))


def _oversized() -> Iterator[_Misuser]:
    filler = b"a" * (8 << 20)
    more_headers = wire.frame(wire.CONTINUATION, 0, 1, wire.header_block({"a": "b" * 100}) * 100)
    inputs = [
        ("grpc", wire.PREFACE + wire.grpc_call(1, wire.grpc_message(filler))),
        ("grpc", wire.PREFACE + wire.grpc_headers(1, flags=0) + more_headers * 800),
        ("http", _GET[:-2] + b"a: " + filler),
        ("http", _GET[:-2] + b"a: b\r\n" * (1 << 20)),
        ("http", wire.http_request("/json", {"Content-Length": str(2**40)}, "POST") + filler),
        ("spoe", wire.SPOP_HELLO + wire.spop_frame(3, filler)),
    ]
    for port, data in inputs * 10:
        yield _Misuser(port, [data])


def _malformed() -> Iterator[_Misuser]:
    random = Random(0)
    for _ in range(250):
        for port, data in _VALID.items():
            yield _Misuser(port, [wire.damaged(data, random)])


class _Connection:
    def __init__(self, misuser: _Misuser, port: int) -> None:
        self.socket = socket.socket()
        # So that unread replies pile up in the server, and not in our kernel.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self.socket.settimeout(20)
        self.socket.connect(("127.0.0.1", port))
        self.socket.setblocking(False)
        self._parts, self._half_closes = iter(misuser.parts), misuser.half_closes
        self._unsent = memoryview(b"")

    def send(self) -> int:
        # A full socket and one that the server has closed are both as expected.
        with suppress(OSError):
            self._unsent = self._unsent or memoryview(next(self._parts, b""))
            sent = self.socket.send(self._unsent) if self._unsent else 0
            self._unsent = self._unsent[sent:]
            if self._half_closes and not self._unsent:
                self.socket.shutdown(socket.SHUT_WR)
            return sent
        return 0


def _misuse(
    kinds: list[Callable[[], Iterator[_Misuser]]], ports: dict[str, int], seconds: float
) -> tuple[int, int]:
    """One kind after the other. Returns the number of connections, and of bytes sent."""
    opened = sent = 0
    for kind in kinds:
        connections = [_Connection(each, ports[each.port]) for each in kind()]
        end = monotonic() + seconds
        while monotonic() < end:
            sent += sum(each.send() for each in connections)
            sleep(0.02)
        for each in connections:
            each.socket.close()
        opened += len(connections)
    return opened, sent


def _run(trial: Trial, *kinds: Callable[[], Iterator[_Misuser]]) -> None:
    trial.store()
    trial.serve()
    trial.watch_memory(_ALLOWED_GROWTH)
    target, began = trial.instances[0], monotonic()
    ports = {"grpc": target.grpc_port, "http": target.http_port, "spoe": target.spoe_port}
    # In another process, so that it does not delay the callers that are being timed.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        opened, sent = pool.submit(_misuse, list(kinds), ports, trial.form.misuse_seconds).result()
    waits = sorted(call.ended - call.sent for call in trial.load.calls if call.sent > began)
    trial.note(f"{opened:,} connections sent {sent / 2**20:,.0f} MB")
    trial.note(f"others' p99 {waits[len(waits) * 99 // 100] * 1000:.0f} ms")


def slow_callers(trial: Trial) -> None:
    """slow, stalled, deaf and half-closed callers"""
    _run(trial, _slow, _unfinished, _deaf, _half_closed)


def reset_flood(trial: Trial) -> None:
    """a flood of HTTP/2 resets"""
    _run(trial, _resets)


def bad_input(trial: Trial) -> None:
    """oversized and malformed gRPC, HTTP and SPOE"""
    _run(trial, _oversized, _malformed)
