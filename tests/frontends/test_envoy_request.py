"""The shortcut for one short entry must read exactly what protobuf's parser does."""

from random import Random

from google.protobuf.message import DecodeError

from harness.wire import damaged
from ratekeeper_server.frontends.envoy_request import NoUnit, decode, decode_any
from tests.calls import descriptor


def reading(read, encoded):
    try:
        return read(encoded)
    except (DecodeError, NoUnit) as error:
        return type(error)


def test_the_shortcut_agrees_with_the_parser():
    random = Random(0)
    for _ in range(20_000):
        key = random.choice(
            [b"", b"k", b"\x12\x01", b"ratekeeper.settle", b"k" * random.randrange(130)]
        )
        value = bytes(
            random.choices(b"\x00\x01\x02\x0a\x12", k=random.choice([0, 1, 5, 110, 123, 130]))
        )
        entries = [(key, value)] * random.choice([1, 1, 1, 2])
        encoded = descriptor(*entries, cost=random.choice([None, None, 0, 7])).SerializeToString()
        for each in encoded, damaged(encoded, random):
            assert reading(decode, each) == reading(decode_any, each)
