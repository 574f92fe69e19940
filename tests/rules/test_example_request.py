"""The request that an empty dashboard offers meets a limit, whatever form the rules have."""

import pytest

from ratekeeper_server.rules.loader import load
from ratekeeper_server.rules.wording.example import example_request

SHARED = "limits: [{name: all, rate: 1/s}]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SHARED, ""),
        ("limits: []", None),
        (f"access: [{{deny: all}}]\n{SHARED}", None),
        (f"access: [{{allow: 10.1.0.0/16}}, {{deny: all}}]\n{SHARED}", "client_ip=10.1.0.0"),
        ("limits: [{name: a, when: {path: /}, per: user, rate: 1/s}]", "user=example path=/"),
        (
            "limits: [{name: a, when: {path: '*.php', host: '*.test'}, rate: 1/s}]",
            "path=/example.php host=example.test",
        ),
        (
            "descriptors: [{key: plan, value: free, descriptors:"
            " [{key: remote_address, rate_limit: {unit: day, requests_per_unit: 1}}]}]",
            "plan=free remote_address=192.0.2.1",
        ),
    ],
)
def test_a_request_is_made_from_the_rules(write, text, expected):
    pairs = example_request(load([write(f"domain: test\n{text}")]).domains[b"test"])

    assert (None if pairs is None else b" ".join(map(b"=".join, pairs)).decode()) == expected
