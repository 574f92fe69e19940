"""A caller must not get a fresh bucket, or miss a limit, by spelling a request another way."""

import pytest

from ratekeeper_server.rules.loader import load
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.rules.wording.masking import caller_label
from tests.rules.asking import buckets, matches, names

CDN = "trusted_proxies: [10.0.0.0/8]\nclient_ip_header: CF-Connecting-IP"


def callers(rules, *pairs):
    return [caller_label(limit, subject) for limit, subject in matches(rules, *pairs)]


@pytest.mark.parametrize("path", ["/LOGIN", "/Login/", "/%4Cogin", "/log%C4%B1n", "/A/../LOGIN?x"])
def test_when_ignores_the_case_of_a_path(domain, path):
    rules = domain("when: {path: /login}, per: path", "when: {path: /Log*}")

    assert names(rules, f"path={path}")[-1] == "l1"
    assert matches(rules, "path=/login")[0] in matches(rules, f"path={path}")


def test_what_grants_something_does_not(domain):
    rules = domain("unless: {path: /health}", "reserve: {share: 100%, when: {path: /pay}}")

    assert [names(rules, f"path={each}") for each in ("/health", "/HEALTH")] == [
        ["l1"],
        ["l0", "l1"],
    ]
    assert [matches(rules, f"path={each}")[1][0].size for each in ("/pay", "/PAY")] == [1, 0]


def test_paths_that_no_rule_names_keep_their_own_buckets(domain):
    assert len(buckets(domain("per: path"), "path", ["/aB", "/Ab"])) == 2


@pytest.mark.parametrize("scheme", ["Bearer", "Basic", "Token", "ApiKey", "AWS4-HMAC-SHA256"])
def test_a_scheme_has_one_bucket_and_keeps_its_usual_key(domain, scheme):
    rules = domain(f"when: {{header:Authorization: {scheme} *}}, per: header:Authorization")
    spellings = [f"{scheme} k1", f"{scheme.lower()} k1", f"{scheme.upper()} \t k1 "]

    assert all(names(rules, f"header:authorization={each}") for each in spellings)
    usual = spellings[0].encode()
    assert buckets(rules, "header:authorization", spellings) == {b"%d:%b" % (len(usual), usual)}
    assert len(buckets(rules, "header:authorization", [f"{scheme} k1", f"{scheme} K1"])) == 2


def test_ignore_case_trims_and_folds_the_values_of_one_limit(domain):
    rules = domain("per: query:email, ignore_case: true", "per: query:email")
    spellings = ["a@example.org", "A@example.org+", "%09A@EXAMPLE.ORG%C2%A0"]
    found = [matches(rules, f"path=/?email={each}") for each in spellings]

    assert {each[0][1] for each in found} == {b"13:a@example.org"}
    assert len({each[1][1] for each in found}) == 3
    assert len(buckets(rules, "query:email", ["straße", "STRASSE"])) == 3


def test_ignore_case_leaves_an_address_alone(domain):
    rules = domain("per: [client_ip, user], ignore_case: true")

    assert len(buckets(rules, "client_ip", ["192.0.2.65", "192.0.2.97", "192.0.2.32"])) == 3


@pytest.mark.parametrize(
    ("pairs", "client"),
    [
        (["client_ip=10.0.0.1", "header:CF-Connecting-IP=2001:db8::1"], "2001:db8::"),
        (["header:cf-connecting-ip=2001:db8::2", "remote_address=10.0.0.1"], "2001:db8::"),
        (["client_ip=1.1.1.1, 10.0.0.1", "header:cf-connecting-ip=192.0.2.1"], "192.0.2.1"),
        (["client_ip=10.0.0.1", "header:cf-connecting-ip=1.1.1.1,192.0.2.1"], "192.0.2.1"),
        (["client_ip=192.0.2.9", "header:cf-connecting-ip=192.0.2.1"], "192.0.2.9"),
        (["client_ip=10.0.0.1, 192.0.2.9", "header:cf-connecting-ip=192.0.2.1"], "192.0.2.9"),
        (["client_ip=192.0.2.9, 10.0.0.1", "header:cf-connecting-ip=unknown"], "192.0.2.9"),
        (["client_ip=192.0.2.9, 10.0.0.1"], "192.0.2.9"),
    ],
)
def test_client_ip_header_is_believed_only_from_a_trusted_proxy(domain, pairs, client):
    assert callers(domain("per: client_ip", head=CDN), *pairs) == [f"client_ip={client}"]


def test_conditions_and_the_access_list_see_that_address(domain):
    rules = domain(
        "when: {client_ip: 192.0.2.0/24}", "", head=f"{CDN}\naccess: [{{exempt: 10.0.0.0/8}}]"
    )

    assert names(rules, "client_ip=10.0.0.1", "header:cf-connecting-ip=192.0.2.1") == ["l0", "l1"]
    assert names(rules, "client_ip=10.0.0.1") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client_ip_header: CF-Connecting-IP", ":2: anyone can send that header"),
        ("client_ip_header: A, B\ntrusted_proxies: all", ":2: .* is not one header's name"),
        ("limits: [{name: a, rate: 1/s, ignore_case: true}]", ":2: `ignore_case` applies to"),
    ],
)
def test_nonsense_gets_its_line_and_cause(write, text, message):
    with pytest.raises(RulesError, match=message):
        load([write(f"domain: d\n{text}\n")])


def test_a_preflight_without_the_key_is_counted_by_its_address(domain):
    rules = domain("per: header:X-Api-Key, show_values: true")

    def caller(*pairs):
        return callers(rules, "client_ip=192.0.2.1", *pairs)

    by_address = caller("method=OPTIONS")
    assert by_address[0].startswith("header:x-api-key='' client_ip=192.0.2.1...#")
    assert caller("method=options", "header:x-api-key=") == by_address
    assert caller("method=OPTIONS", "header:x-api-key=k1") == ["header:x-api-key=k1"]
    keyless = ["header:x-api-key='' (requests with no header:x-api-key)"]
    assert caller("method=GET") == caller("method=OPTIONS", "method=GET") == keyless


@pytest.mark.parametrize(
    ("sent", "value"),
    [(r'"\a\a"', b"aa"), (r'"\101\400\\\""', b'A400\\"'), ('"', b'"'), (r"a\141", rb"a\141")],
)
def test_a_cookie_is_unquoted_as_servers_do(domain, sent, value):
    expected = {b"%d:%b" % (len(value), value)}

    assert buckets(domain("per: cookie:x"), "header:cookie", [f"y=1; x={sent}"]) == expected
