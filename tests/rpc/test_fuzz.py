"""Random input for the parsers that we wrote. FUZZ_SEED chooses other input."""

import os
import socket
from contextlib import suppress
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address, ip_network
from itertools import pairwise
from random import Random

import ngh2
import pytest
from google.protobuf.message import DecodeError

from harness import wire
from harness.wire import damaged
from ratekeeper.v1 import limiter_pb2 as pb
from ratekeeper_server.rpc import spop
from ratekeeper_server.rpc.grpc_method import MAX_MESSAGE, Status
from ratekeeper_server.rules.files import quantities
from ratekeeper_server.rules.values.addresses import IPV4, UNKNOWN, address, network
from ratekeeper_server.rules.values.attributes import AttributeReader
from tests.calls import check, check_request

RULES = """
domain: test
limits:
  - {name: users, per: [user, client_ip, "header:a", "cookie:b", "query:c", host], rate: 1000/y}
"""
UNITS_US = {"ms": 1000, "s": 10**6, "min": 60 * 10**6, "Hours": 3600 * 10**6, "d": 86400 * 10**6}
ACK, DISCONNECT = 0x67, 0x66


@pytest.fixture
def random():
    return Random(int(os.environ.get("FUZZ_SEED", 0)))


@pytest.fixture
def survivor(service):
    logged = len(service.log)
    yield service
    assert check(service, "user=afterwards").limit.remaining == 999
    assert "Traceback" not in service.log[logged:]


def pieces(data, random):
    cuts = sorted(random.randint(0, len(data)) for _ in range(random.randrange(6)))
    return [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def connect(port):
    caller = socket.create_connection(("127.0.0.1", port), timeout=20)
    caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return caller


def send_and_leave(port, data):
    """Gives what the server says before it closes, which it must."""
    received = b""
    with connect(port) as caller, suppress(ConnectionError):
        caller.sendall(data)
        with suppress(OSError):  # it may have closed already
            caller.shutdown(socket.SHUT_WR)
        while part := caller.recv(65536):
            received += part
    return received


class GrpcCaller:
    """Sends any bytes as a call's body, cut into frames and packets at random."""

    def __init__(self, caller, random):
        self._socket, self._random = caller, random
        self._http2 = ngh2.Connection(ngh2.Role.CLIENT)
        self._http2.initiate_connection()

    def call(self, body):
        http2 = self._http2
        fields = {":method": "POST", ":scheme": "http", ":path": wire.CHECK, ":authority": "x"}
        stream = http2.send_request([(k.encode(), v.encode()) for k, v in fields.items()])
        parts, sent = pieces(body, self._random), b""
        for number, part in enumerate(parts, 1):
            http2.send_data(stream, part, end_stream=number == len(parts))
            sent += http2.data_to_send()
        for packet in pieces(sent, self._random):
            self._socket.sendall(packet)
        reply, headers = b"", {}
        while b"grpc-status" not in headers:
            received = self._socket.recv(65536)
            assert received, "the connection was closed"
            http2.receive_data(received)
            for event in http2.events():
                if getattr(event, "stream_id", None) == stream:
                    reply += getattr(event, "data", b"")
                    headers.update(getattr(event, "headers", ()))
        return int(headers[b"grpc-status"]), pb.Decision.FromString(reply[5:])


def test_a_grpc_message_may_be_cut_anywhere(survivor, random):
    with connect(survivor.grpc_port) as connection:
        caller = GrpcCaller(connection, random)
        for _ in range(200):
            attributes = f"user={random.randbytes(random.choice([8, 100, 10_000])).hex()}"
            body = wire.grpc_message(check_request(attributes).SerializeToString())
            status, decision = caller.call(body)

            assert (status, decision.limit.remaining) == (0, 999)
            assert check(survivor, attributes).limit.remaining == 998  # the same key


def expected_status(body):
    if len(body) < 5:
        return Status.INTERNAL
    if (length := int.from_bytes(body[1:5])) > MAX_MESSAGE:
        return 0  # a refusal, since an error would let the request through
    if length != len(body) - 5:
        return Status.INTERNAL
    if body[0]:
        return Status.UNIMPLEMENTED  # It is marked as compressed, and is not gzip.
    try:
        return 0 if pb.CheckRequest.FromString(body[5:]).domain == "test" else Status.NOT_FOUND
    except DecodeError:
        return Status.INVALID_ARGUMENT


def test_a_damaged_grpc_message_gets_its_status_and_spares_the_connection(survivor, random):
    message, seen = check_request("user=kim client_ip=192.0.2.1").SerializeToString(), set()
    with connect(survivor.grpc_port) as connection:
        caller = GrpcCaller(connection, random)
        for _ in range(1500):
            body = random.choice(
                [
                    damaged(wire.grpc_message(message), random),
                    wire.grpc_message(damaged(message, random)),
                ]
            )
            status, decision = caller.call(body)
            seen.add(status)

            assert status == expected_status(body), body
            if not status and int.from_bytes(body[1:5]) > MAX_MESSAGE:
                assert decision.reason == pb.Decision.TOO_LARGE
    assert len(seen) == 5


def test_damaged_http2_harms_no_other_caller(survivor, random):
    body = wire.grpc_message(check_request("user=kim").SerializeToString())
    calls = [
        wire.grpc_call(1, body),
        wire.grpc_call(3, body, ends=False),
        wire.frame(wire.RESET, 0, 3, bytes(4)),
        wire.grpc_call(5, wire.grpc_message(b""), "/grpc.health.v1.Health/Watch"),
        wire.frame(wire.PING, 0, 0, bytes(8)),
        wire.frame(wire.WINDOW, 0, 0, (1).to_bytes(4)),
    ]
    for _ in range(1000):
        send_and_leave(survivor.grpc_port, damaged(wire.PREFACE + b"".join(calls), random))


def test_whatever_an_end_user_forwards_gets_a_verdict(survivor, random):
    usual = {
        "X-Forwarded-For": b'192.0.2.1:80, "[2001:db8::1%eth0]:443"',
        "X-Forwarded-Uri": b"/a/../%2e/b;x?c=%ff+1&c=2#d",
        "X-Forwarded-Host": b"Example.COM.:8080",
        "Cookie": b'b="\\073x"; b=%00',
        "A": b"1,2, 3",
    }
    with connect(survivor.http_port) as caller, caller.makefile("rb") as replies:
        for _ in range(1000):
            headers = {
                name: damaged(value, random).translate(None, b"\r\n").decode("latin-1")
                for name, value in usual.items()
            }
            caller.sendall(wire.http_request("/auth_request/test", headers))

            assert replies.readline()[9:12] in (b"204", b"403"), headers
            while replies.readline().strip():
                pass


def test_spop_numbers_and_strings_survive_a_round_trip(random):
    for _ in range(5000):
        number, value = random.getrandbits(random.randint(1, 64)), random.randbytes(300)
        value = value[: random.randint(0, 300)]
        data = spop.varint(number) + spop.text(value)
        read, at = spop.read_varint(data, 0)

        assert (read, *spop.read_text(data, at)) == (number, value, len(data))


def test_spop_readers_stay_within_their_input(random):
    for _ in range(10_000):
        data = damaged(spop.text(bytes(random.choice([0, 5, 240]))), random)
        for read in spop.read_varint, spop.read_text:
            with suppress(IndexError, ValueError):
                assert 0 < read(data, 0)[1] <= len(data)


def spop_reply(replies):
    """Its type and the whole of it."""
    reply = replies.read(int.from_bytes(replies.read(4)))
    return reply[0], reply


def header_list(**headers):
    texts = [spop.text(part.encode()) for pair in headers.items() for part in pair]
    return b"".join(texts) + b"\0\0"


def test_spop_frames_may_be_cut_anywhere(survivor, random):
    with connect(survivor.spoe_port) as caller, caller.makefile("rb") as replies:
        caller.sendall(wire.SPOP_HELLO)
        spop_reply(replies)
        for _ in range(200):
            streams = [random.getrandbits(random.randint(1, 40)) for _ in range(3)]
            user = random.randbytes(random.choice([8, 240, 3000]))
            sent = [wire.spop_notice({b"domain": b"test", b"user": user}, n) for n in streams]
            for packet in pieces(b"".join(sent), random):
                caller.sendall(packet)
            answers = [spop_reply(replies) for _ in streams]

            assert all(kind == ACK and b"allow" in reply for kind, reply in answers)
            assert sorted(spop.read_varint(reply, 5)[0] for _, reply in answers) == sorted(streams)


def test_a_damaged_spop_message_is_answered_or_ends_its_connection(survivor, random):
    headers = header_list(host="example.com", cookie="b=1")
    notice = wire.spop_notice({b"domain": b"test", b"user": 70_000, b"headers": headers})
    seen = set()
    for _ in range(1000):
        with connect(survivor.spoe_port) as caller, caller.makefile("rb") as replies:
            caller.sendall(wire.SPOP_HELLO + wire.spop_frame(3, damaged(notice[11:], random)))
            spop_reply(replies)
            kind, reply = spop_reply(replies)
            seen.add(kind)

            assert kind == ACK or (b"invalid frame" in reply and not replies.read())
    assert seen == {ACK, DISCONNECT}


def test_damaged_spop_framing_harms_no_other_caller(survivor, random):
    valid = wire.SPOP_HELLO + wire.spop_notice({b"domain": b"test"}) + wire.spop_frame(2, b"")
    for _ in range(1000):
        send_and_leave(survivor.spoe_port, damaged(valid, random))


def some_duration(random):
    parts = [(random.randint(1, 500), unit) for unit in random.sample(sorted(UNITS_US), 2)]
    parts, space = parts[: random.randint(1, 2)], random.choice(["", " "])
    text = space.join(f"{number}{space}{unit}" for number, unit in parts)
    return text, sum(number * UNITS_US[unit] for number, unit in parts)


def some_rate(random):
    count, (period, period_us) = (
        random.randrange(10 ** random.randint(1, 14)),
        some_duration(random),
    )
    number = format(count, random.choice(["", ",", "_"]))
    return number + random.choice(["/", " / ", "r/", " requests per "]) + period, count, period_us


def test_rates_and_durations_mean_what_they_say(random):
    for _ in range(2000):
        text, count, period_us = some_rate(random)
        assert quantities.rate(text) == quantities.Rate(Fraction(count), period_us), text
        text, length_us = some_duration(random)
        assert quantities.duration_us(text) == length_us, text


def garbled(text, random):
    """With odd bytes, or with characters that Python takes for digits, letters and spaces."""
    if random.random() < 0.5:
        return damaged(text.encode(), random).decode(errors="replace")
    at = random.randint(0, len(text))
    odd = random.choices("0.,_'%/-+e \n\xa0\xb2\u0663\u017f\u212a\ud800", k=random.randint(1, 3))
    return text[:at] + "".join(odd) + text[at + random.randint(0, 2) :]


def test_a_garbled_quantity_is_in_range_or_a_value_error(random):
    def is_period(length_us):
        return 1000 <= length_us <= quantities.MAX_PERIOD_US and not length_us % 1000

    def is_count(count):
        return 0 <= count <= quantities.MAX_COUNT

    for _ in range(3000):
        for parse, text, is_sane in [
            (
                quantities.rate,
                some_rate(random)[0],
                lambda rate: is_count(rate.count) and is_period(rate.period_us),
            ),
            (quantities.duration_us, some_duration(random)[0], is_period),
            (quantities.whole_number, "1,234,567", is_count),
            (quantities.share, "12.5%", lambda share: 0 < share <= 1),
        ]:
            text = garbled(text, random)
            try:
                assert is_sane(parse(text)), text
            except ValueError as error:
                assert "`" in str(error), text  # ours quote the input, and Python's do not


def some_address(random):
    """As a proxy might write it, and its number."""
    if random.random() < 0.5:
        v4 = IPv4Address(random.getrandbits(32))
        padded = ".".join(f"{byte:03}" for byte in v4.packed)
        forms = [f"{v4}", f"{v4}:8080", padded, f"::ffff:{v4}", f"[::FFFF:{v4}]:1"]
        number = IPV4 + int(v4)
    else:
        v6 = IPv6Address(1 << 125 | random.getrandbits(125) & ~(0xFFFFFFFF << random.randrange(90)))
        forms = [f"{v6}", v6.exploded.upper(), f"[{v6}]", f"[{v6}%eth0]:443", f"{v6}%1"]
        number = int(v6)
    return random.choice(["{}", " {} ", '"{}"']).format(random.choice(forms)).encode(), number


def test_every_spelling_of_an_address_is_the_same_address(random):
    for _ in range(5000):
        text, number = some_address(random)
        assert address(text) == number, text
        assert 0 <= address(damaged(text, random)) <= UNKNOWN


def test_nothing_that_a_client_prepends_changes_who_it_is(random):
    reader = AttributeReader([b"client_ip"], [network("10.0.0.0/8")])
    for _ in range(3000):
        client, number = some_address(random)
        if number >> 24 == (IPV4 >> 24) + 10:
            continue
        forged = damaged(b"%b,10.0.0.1" % some_address(random)[0], random)
        hops = [forged, client, *[b" 10.1.2.3:80"] * random.randrange(3)]

        assert reader.client(b",".join(hops)) == (number, reader.client(client)[1]), hops


def test_networks_agree_with_the_standard_library(random):
    for _ in range(3000):
        first = random.choice([IPv4Address(random.getrandbits(32)), IPv6Address(1 << 125)])
        text = f"{first}/{random.randint(0, first.max_prefixlen)}"
        known = ip_network(text, strict=False)
        start = int(known.network_address) + IPV4 * (known.version == 4)
        assert network(text) == (start, start + known.num_addresses)

        text = garbled(text, random)
        try:
            start, end = network(text)
            assert 0 <= start < end <= UNKNOWN + 1
        except ValueError as error:
            assert "`" in str(error), text
