"""The HTTP and SPOE ports, spoken to directly."""

import asyncio
import socket
from contextlib import suppress
from random import Random

import httpx
import pytest
import uvloop

from harness.processes import wait_until
from ratekeeper_server.rpc import listener, spop
from ratekeeper_server.rpc.http import HttpServer
from tests.calls import passes

RULES = """
domain: test
limits:
  - {name: users, when: {"header:x-user": "*"}, per: "header:x-user", rate: 2/d}
  - {name: slots, when: {"header:x-job": "*"}, per: "header:x-job", concurrency: 1}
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


@pytest.mark.parametrize("target", [b"*livez/../login", b"*livez", b"*", b"http://a/livez"])
def test_only_a_path_chooses_a_route(service, target):
    sent = b"GET %b HTTP/1.1\r\nConnection: close\r\n\r\n" % target

    assert exchange(service.http_port, sent)[9:12] == b"400"


def test_a_long_folded_header_gets_400_but_a_body_may_have_such_lines(service):
    head, lines = b"POST /livez HTTP/1.1\r\nConnection: close\r\n", b"\r\n c" * 17_000
    folded = b"%ba: b%b\r\n\r\n" % (head, lines)
    indented = b"%bContent-Length: %d\r\n\r\n%b" % (head, len(lines), lines)

    assert exchange(service.http_port, folded)[9:12] == b"400"
    assert exchange(service.http_port, indented)[9:12] == b"200"


def test_waiting_connections_are_accepted_together():
    async def turns_to_accept(count):
        server, bound = HttpServer({}), socket.create_server(("127.0.0.1", 0), backlog=count)
        callers = [socket.create_connection(bound.getsockname()) for _ in range(count)]
        await server.start(bound)
        turns = 0
        while len(server.connections) < count:
            await asyncio.sleep(0)
            turns += 1
        for each in callers:
            each.close()
        await server.stop(1)
        return turns

    assert uvloop.run(turns_to_accept(100)) < 10


def test_past_the_limit_on_connections_only_unused_ones_are_closed(monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(listener, "FIRST_CALL_SECONDS", -1)

    async def run():
        held = asyncio.Queue()
        server = HttpServer({"hold": held.put_nowait})
        bound = socket.create_server(("127.0.0.1", 0))
        await server.start(bound)

        async def call():
            reader, writer = await asyncio.open_connection(*bound.getsockname())
            writer.write(b"GET /hold HTTP/1.1\r\n\r\n")
            return reader, writer, await held.get()

        busy = [await call()]
        idle, idle_writer, request = await call()
        request.respond(204)
        await idle.readuntil(b"\r\n\r\n")
        silent, silent_writer = await asyncio.open_connection(*bound.getsockname())
        busy.append(await call())
        assert (await silent.read(), idle.at_eof()) == (b"", False)
        busy += [await call() for _ in range(3)]
        assert await idle.read() == b""

        assert [request.respond(204) for _, _, request in busy] == [True] * 5
        for writer in idle_writer, silent_writer, *(writer for _, writer, _ in busy):
            writer.close()
        await server.stop(1)

    uvloop.run(asyncio.wait_for(run(), 10))


def take_slots(service, count, token=""):
    headers = [("x-job", str(n)) for n in range(count)] + [("ratekeeper-token", token)]
    reply = httpx.get(f"{service.http}/auth_request/test", headers=headers)
    return reply.headers["ratekeeper-lease"].encode()


def send_datagram(port, message):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        sender.sendto(message, ("127.0.0.1", port))


LOGGED = b'<134>1 2030-01-01T00:00:00Z host haproxy 1 - [ratekeeper lease="%b'


def test_haproxys_log_releases_by_tcp_wherever_its_lines_are_split(service, db):
    lines = LOGGED % b'-"] GET /\n' + LOGGED % take_slots(service, 3) + b'"] GET /\n'
    with socket.create_connection(("127.0.0.1", service.spoe_port)) as log:
        log.sendall(lines[:-50])
        assert passes(service, "header:x-user=bo")
        log.sendall(lines[-50:])

    wait_until(lambda: db.dbsize() == 1)


@pytest.mark.parametrize(("length", "released"), [(54, 1), (106, 1), (107, 2), (161, 3)])
def test_a_lease_that_haproxy_cut_short_frees_the_slots_that_it_still_names(
    service, db, length, released
):
    send_datagram(service.spoe_port, LOGGED % take_slots(service, 4)[:length])

    wait_until(lambda: db.dbsize() == 4 - released)
    assert "cut a lease short" in service.log


def test_a_release_by_syslog_needs_the_token(serve, db):
    service = serve(RULES, "--token", "secret", "--workers", "2")
    message = b"<190>Jan  1 00:00:00 nginx: /release/" + take_slots(service, 1, "secret")
    for wrong in message, message + b" guess", b"", b": /check/test secret":
        send_datagram(service.http_port, wrong)
    with pytest.raises(KeyError):
        take_slots(service, 1, "secret")

    send_datagram(service.http_port, message + b" secret")
    wait_until(lambda: db.dbsize() == 0)
    assert "syslog" not in service.log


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
