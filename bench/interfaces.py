"""The headline case through each of the server's other interfaces."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from bench.gateways import exchange
from bench.load import Run, drive
from bench.realistic import RULES, Visits
from bench.rig import Rig, Server, median_of, print_table
from bench.versus import MANY, WIDE
from harness.wire import CHECK, spop_notice
from ratekeeper.v1.limiter_pb2 import CheckRequest, Decision
from ratekeeper_server.rpc import spop

_USUAL_HEADERS = {b"user-agent": b"curl/8.5.0", b"accept": b"*/*", b"accept-encoding": b"gzip"}

Attributes = dict[bytes, bytes]


def _headers(sent: Attributes) -> Attributes:
    return {b"host": sent[b"host"], **_USUAL_HEADERS, b"x-api-key": sent[b"header:x-api-key"]}


def _http(route: bytes, server: Server, visits: Visits) -> Callable[[], Run]:
    def message(sent: Attributes) -> bytes:
        names = {b"for": b"remote_address", b"host": b"host", b"method": b"method", b"uri": b"path"}
        headers = _headers(sent) | {
            b"x-forwarded-" + key: sent[name] for key, name in names.items()
        }
        return b"GET /%b/shop HTTP/1.1\r\n%b\r\n" % (
            route,
            b"".join(b"%b: %b\r\n" % each for each in headers.items()),
        )

    assert server.service
    messages = list(map(message, visits.attributes))
    return partial(exchange, server.service.http_port, WIDE.connections, messages, b'"address";r=')


def _spoe(server: Server, visits: Visits) -> Callable[[], Run]:
    def message(sent: Attributes) -> bytes:
        block = b"".join(spop.text(each) for pair in _headers(sent).items() for each in pair)
        arguments = {
            b"domain": b"shop",
            b"client_ip": sent[b"remote_address"],
            b"headers": block + b"\0\0",
        }
        return spop_notice({**arguments, b"method": sent[b"method"], b"path": sent[b"path"]})

    assert server.service
    messages = list(map(message, visits.attributes))
    return partial(exchange, server.service.spoe_port, WIDE.connections, messages, b'"address";r=')


def _api(server: Server, visits: Visits) -> Callable[[], Run]:
    def message(sent: Attributes) -> bytes:
        request = CheckRequest(domain="shop")
        for name, value in sent.items():
            request.attributes.add(name=name.decode(), value=value.decode())
        return request.SerializeToString()

    def load() -> Run:
        run = drive(server.port, CHECK, MANY, messages)
        if sum(Decision.FromString(each or b"").allowed for each in run.replies) != visits.due:
            raise AssertionError("our API miscounted")
        return run

    messages = list(map(message, visits.attributes))
    return load


def run(rig: Rig, earlier: str | None, calls: int, rounds: int) -> None:
    interfaces: dict[str, Callable[[Server, Visits], Callable[[], Run]]] = {
        "/auth_request, 64 x 1": partial(_http, b"auth_request"),
        "/check, 64 x 1": partial(_http, b"check"),
        "SPOE, 64 x 1": _spoe,
        "our API, 4 x 64": _api,
    }
    rows = []
    with ExitStack() as stack:
        commits = [""] if earlier is None else ["", earlier]
        servers = [stack.enter_context(rig.ours(RULES, commit=each)) for each in commits]
        for name, prepare in interfaces.items():
            runs = [
                [rig.measure(server, prepare(server, visits))[0] for server in servers]
                for visits in (Visits.zipf(calls // 3) for _ in range(rounds))
            ]
            now, *before = (median_of(list(each)) for each in zip(*runs, strict=True))
            cells = [
                f"{e.cost_cell} ({now.per_cpu_second / e.per_cpu_second:.2f}x)" for e in before
            ]
            rows.append([name, now.cost_cell, *cells])
    header = ["interface", *(server.name for server in servers)]
    print_table("Server + Redis CPU for each decision, in µs", header, rows)
