"""The HTTP and SPOE ports, spoken to directly."""

import socket
from contextlib import suppress
from random import Random

import httpx
import pytest

from ratekeeper_server.rpc import spop
from tests.calls import passes

RULES = """
domain: test
limits:
  - {name: users, when: {"header:x-user": "*"}, per: "header:x-user", rate: 2/d}
"""


def exchange(port, sent):
    """All that the server says until it closes."""
    received = b""
    with socket.create_connection(("127.0.0.1", port), timeout=10) as caller:
        caller.sendall(sent)
        with suppress(ConnectionResetError):
            while part := caller.recv(65536):
                received += part
    return received


def test_auth_request_has_no_body(service):
    replies = [
        httpx.get(f"{service.http}/auth_request/test", headers={"x-user": "kim"}) for _ in range(3)
    ]

    assert [(each.status_code, each.content) for each in replies] == [
        (204, b""),
        (204, b""),
        (403, b""),
    ]
    assert replies[2].headers["ratekeeper-refusal"] == "429"


def test_pipelined_requests_are_answered_in_order(service):
    check = b"GET /check/test HTTP/1.1\r\nX-User: \x01\x7f\r\n\r\n"
    received = exchange(
        service.http_port, check * 3 + b"HEAD /livez HTTP/1.1\r\n\r\nGET /x HTTP/1.0\r\n\r\n"
    )

    assert [part[:3] for part in received.split(b"HTTP/1.1 ")[1:]] == [
        b"200",
        b"200",
        b"429",
        b"200",
        b"404",
    ]
    assert b"\r\n\r\nOK" not in received


@pytest.mark.parametrize(
    ("path", "status"), [(b"/check/test", b"429"), (b"/auth_request/test", b"403")]
)
@pytest.mark.parametrize(
    "headers", [b"a: " + b"b" * 2**21 + b"\r\n", b"a: b\r\n" * 5000], ids=["bytes", "count"]
)
def test_an_oversized_check_is_refused_not_failed(service, path, status, headers):
    sent = b"GET %b HTTP/1.1\r\nConnection: close\r\n%b\r\n" % (path, headers)

    assert exchange(service.http_port, sent)[9:12] == status


def test_nonsense_gets_400(service):
    assert exchange(service.http_port, b"\x16\x03\x01 hello").startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    ("number", "length"),
    [(0, 1), (239, 1), (240, 2), (2287, 2), (2288, 3), (264_431, 3), (264_432, 4), (2**64 - 1, 10)],
)
def test_haproxys_varint(number, length):
    assert spop.read_varint(spop.varint(number) + b"rest", 0) == (number, length)


def frame(kind, content):
    return (7 + len(content)).to_bytes(4) + bytes([kind, 0, 0, 0, 1, 5, 6]) + content


def test_damaged_frames_harm_no_other_caller(service):
    arguments = {b"domain": b"test", b"header:x-user": b"kim", b"number": 70_000}
    message = (
        spop.text(b"check")
        + b"\x03"
        + b"".join(spop.text(k) + spop.typed(v) for k, v in arguments.items())
    )
    random = Random(0)
    for _ in range(300):
        damaged = bytearray(
            message[: random.randint(1, len(message))] if random.random() < 0.3 else message
        )
        damaged[random.randrange(len(damaged))] = random.randrange(256)
        assert exchange(service.spoe_port, frame(3, bytes(damaged)) + frame(2, b""))

    assert b"frame is too big" in exchange(service.spoe_port, b"GET / HTTP/1.1\r\n\r\n")
    assert passes(service, "header:x-user=bo")
    assert "Traceback" not in service.log
