"""Raw gRPC, HTTP and SPOP input, for callers that no library would let misbehave."""

import struct
from collections.abc import Mapping
from random import Random

from ratekeeper_server.rpc import spop

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4
CHECK = "/ratekeeper.v1.Limiter/Check"

FRAME = struct.Struct(">IBI")  # length and type, flags, stream
_FRAME_SIZE = 16_384


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0)
PREFACE = GREETING + frame(SETTINGS, ACK, 0)


def header_block(fields: Mapping[str, str]) -> bytes:
    """HPACK literals, each shorter than 127 bytes."""
    return b"".join(
        b"\0%c%b%c%b" % (len(name), name.encode(), len(value), value.encode())
        for name, value in fields.items()
    )


def grpc_headers(stream: int, path: str = CHECK, flags: int = END_HEADERS) -> bytes:
    post_http = b"\x83\x86"
    fields = {":path": path, ":authority": "x", "content-type": "application/grpc"}
    return frame(HEADERS, flags, stream, post_http + header_block(fields))


def grpc_message(message: bytes) -> bytes:
    return struct.pack(">BI", 0, len(message)) + message


def grpc_call(stream: int, body: bytes, path: str = CHECK, ends: bool = True) -> bytes:
    parts = [body[at : at + _FRAME_SIZE] for at in range(0, len(body), _FRAME_SIZE)] or [b""]
    data = [frame(DATA, 0, stream, part) for part in parts[:-1]]
    return b"".join([grpc_headers(stream, path), *data, frame(DATA, ends, stream, parts[-1])])


def http_request(path: str, headers: Mapping[str, str], method: str = "GET") -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode("latin-1")


def spop_frame(kind: int, content: bytes, stream: int = 0) -> bytes:
    body = bytes([kind, 0, 0, 0, 1]) + spop.varint(stream) + b"\1" + content
    return len(body).to_bytes(4) + body


def _spop_pairs(pairs: Mapping[bytes, bytes | int]) -> bytes:
    return b"".join(spop.text(name) + spop.typed(value) for name, value in pairs.items())


def spop_notice(arguments: Mapping[bytes, bytes | int], stream: int = 1) -> bytes:
    message = spop.text(b"check") + bytes([len(arguments)]) + _spop_pairs(arguments)
    return spop_frame(3, message, stream)


SPOP_HELLO = spop_frame(1, _spop_pairs({b"supported-versions": b"2.0", b"max-frame-size": 16_380}))


def damaged(data: bytes, random: Random) -> bytes:
    """With a few bytes changed, added, repeated or removed."""
    result = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, length = random.randint(0, len(result)), random.randint(1, 8)
        part = result[at : at + length]
        result[at : at + length] = random.choice(
            [
                b"",
                part * random.randint(2, 4),
                random.randbytes(len(part)),
                random.randbytes(1) + part,
                random.choice([b"\0", b"\x7f", b"\xf0", b"\xff"]) * len(part[:4]) + part[4:],
                bytes(byte ^ 1 << random.randrange(8) for byte in part[:1]) + part[1:],
            ]
        )
    return bytes(result)
