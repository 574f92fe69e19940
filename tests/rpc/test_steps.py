"""How the gRPC server takes the calls that arrive together through their method's steps."""

import asyncio
import socket
from types import SimpleNamespace

import uvloop

from harness import wire
from ratekeeper_server.rpc.grpc import GrpcServer
from ratekeeper_server.rpc.grpc_method import Method

KEEPS_UP = SimpleNamespace(must_pause=lambda: False, must_shed=lambda timeout, waited: False)
CANCEL = (8).to_bytes(4)


def call(stream, message, path="/a/b"):
    return wire.grpc_call(stream, wire.grpc_message(message), path)


def replies_to(methods, frames, ends):
    """Send the frames at once, and return each stream's messages when so many calls have ended."""

    async def exchange():
        server, bound = GrpcServer(methods, KEEPS_UP), socket.create_server(("127.0.0.1", 0))
        await server.start(bound)
        reader, writer = await asyncio.open_connection(*bound.getsockname())
        writer.write(wire.PREFACE + b"".join(frames))
        messages, ended = {}, set()
        async with asyncio.timeout(20):
            while len(ended) < ends:
                head, flags, stream = wire.FRAME.unpack(await reader.readexactly(9))
                kind, payload = head & 255, await reader.readexactly(head >> 8)
                if kind == wire.DATA:
                    messages[stream] = payload[5:]
                elif kind == wire.HEADERS and flags & wire.END_STREAM:
                    ended.add(stream)
        writer.close()
        await server.stop(0)
        return {stream: messages.get(stream) for stream in ended}

    return uvloop.run(exchange())


def noting(log, name):
    def step(call, work):
        log.append(f"{name} {work.decode()}")
        return work

    return step


def answer(call, work):
    call.reply(work.upper())


def test_each_step_sees_all_the_calls_before_the_next_sees_any():
    log = []
    methods = {"/a/b": Method([noting(log, "first"), noting(log, "second"), answer])}

    assert replies_to(methods, [call(1, b"x"), call(3, b"y")], 2) == {1: b"X", 3: b"Y"}
    assert log == ["first x", "first y", "second x", "second y"]


def test_calls_of_different_methods_keep_their_order():
    log = []
    methods = {path: Method([noting(log, path), answer]) for path in ("/a/b", "/a/c")}

    replies_to(methods, [call(1, b"x"), call(3, b"y", "/a/c"), call(5, b"z")], 3)

    assert log == ["/a/b x", "/a/c y", "/a/b z"]


def test_a_step_that_fails_or_answers_ends_only_its_own_call():
    def sort(call, work):
        if work == b"early":
            call.reply(b"done")
            return None
        return work * (1 // len(work))

    frames = [call(1, b"x"), call(3, b""), call(5, b"early"), call(7, b"y")]

    replies = replies_to({"/a/b": Method([sort, answer])}, frames, 4)

    assert replies == {1: b"X", 3: None, 5: b"done", 7: b"Y"}


def test_a_handler_hears_of_a_call_before_it_hears_of_its_cancellation():
    log = []
    method = Method([noting(log, "got"), answer], on_cancel=lambda call: log.append("cancelled"))
    frames = [call(1, b"x"), wire.frame(wire.RESET, 0, 1, CANCEL), call(3, b"y")]

    assert replies_to({"/a/b": method}, frames, 1) == {3: b"Y"}
    assert log == ["got x", "cancelled", "got y"]
