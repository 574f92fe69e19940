"""How much of a burst the gRPC server reads before it lets the service answer."""

import asyncio
import socket
from collections import Counter
from types import SimpleNamespace

import pytest
import uvloop

from bench.load import Connection
from ratekeeper_server.rpc.grpc import GrpcServer
from ratekeeper_server.rpc.grpc_method import Method

KEEPS_UP = SimpleNamespace(must_pause=lambda: False, must_shed=lambda timeout, waited: False)
CALLERS, CALLS = 4, 400


async def calls_in_each_turn(timeout_ms):
    loop, turn, read = asyncio.get_running_loop(), 0, Counter()
    server = GrpcServer({"/a/b": Method([lambda call, message: read.update([turn])])}, KEEPS_UP)
    bound = socket.create_server(("127.0.0.1", 0))
    callers = [Connection(bound.getsockname()[1], "/a/b", timeout_ms) for _ in range(CALLERS)]
    for caller in callers:
        for index in range(CALLS):
            caller.call(index, b"x" * 50, 0)
        caller.flush()
    await server.start(bound)
    give_up_at = loop.time() + 20
    while read.total() < CALLERS * CALLS and loop.time() < give_up_at:
        await asyncio.sleep(0)
        turn += 1
    for caller in callers:
        caller.socket.close()
    await server.stop(0)
    return read


@pytest.mark.parametrize(("timeout_ms", "most"), [(20, range(1, 250)), (6000, range(400, 1601))])
def test_a_turn_reads_what_can_be_answered_within_the_timeout(timeout_ms, most):
    read = uvloop.run(calls_in_each_turn(timeout_ms))

    assert read.total() == CALLERS * CALLS
    assert max(read.values()) in most
