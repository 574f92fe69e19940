"""Which limits and buckets a request meets in a rule file with `limits`."""

import gc
import ipaddress
from fnmatch import fnmatchcase
from random import Random

import pytest

from harness.processes import ROOT
from ratekeeper_server import memo
from ratekeeper_server.model import Calendar
from ratekeeper_server.rules.loader import load
from ratekeeper_server.rules.matching.matcher import Denied
from ratekeeper_server.rules.problems import RulesError
from ratekeeper_server.rules.values.addresses import Networks, address, network
from tests.rules.asking import buckets, matches, names

LOGIN_SPELLINGS = [
    *("/login", "/login/", "//login", "/./login", "/a/../login", "/../login", "/login/.", "login"),
    *("/%6cogin", "/%6Cogin", "/a/%2e%2e/login", "/a%2f..%2flogin", "/a\\..\\login", "/login;x=1"),
    *(
        "/login?a=b",
        "/login?/../x",
        "/login#x",
        "http://example.com/login?a",
        "/a/..;/login",
        "/a%5cb/..%2flogin",
        "/login/x%2f..%2f..%2fr%2fy/..",
    ),
]


def test_a_path_cannot_be_dodged_by_spelling(domain):
    rules = domain("when: {path: /login}, per: path")

    assert [each for each in LOGIN_SPELLINGS if not names(rules, f"path={each}")] == []
    assert all(
        buckets(rules, "path", ["/login"]) <= buckets(rules, "path", [each])
        for each in LOGIN_SPELLINGS
    )
    assert not buckets(rules, "path", ["/logins", "/login/x", "/login/../x", "/%256cogin", "/", ""])


def test_a_path_that_servers_read_in_two_ways_escapes_neither(domain):
    rules = domain("when: {path: /api/*}", "unless: {path: /health}")

    assert names(rules, "path=/api/..%2fhealth") == ["l0", "l1"]
    assert names(rules, "path=/api/../health") == ["l0", "l1"]
    assert names(rules, "path=//./health") == []


@pytest.mark.parametrize(
    ("rule", "pair", "expected"),
    [
        ("path: /api/*", "path=/api/", True),
        ("path: /api/*", "path=/api", False),
        ("path: /", "path=//", True),
        ("path: /café", "path=/caf%C3%A9", True),
        ("path: /a%20b/", "path=/a b", True),
        ("path: '*.php'", "path=/a/b.php/?x", True),
        ("path: '*/edit'", "path=/a/edit", True),
        ("path: '*/edit'", "path=/credit", False),
        ("host: Example.com", "host=EXAMPLE.com.:8443", True),
        ("host: '*.example.com'", "host=a.example.com:", True),
        ("host: example.com", "Host=example.com..:80:80", True),
        ("host: '[::1]'", "host=[::1]:80", True),
        ("method: [get, HEAD]", "method=Get", True),
        ("header:X-Tier: gold", "Header:x-TIER= gold", True),
        ("header:X-Tier: gold", "header:x-tier=Gold", False),
        ("query:q: a b", "path=/?x=1&%71=a+b", True),
        ("query:q: a", "query:q=a", True),
        ("cookie:id: a", 'header:Cookie=x=1; id="a"', True),
        ("cookie:id: abc", r'header:cookie=id="\141\bc"', True),
        ("method: GET", "method=HEAD", True),
        ("user: 007", "user=007", True),
        ("user: '*'", "other=1", False),
        ("client_ip: 10.1.2.3/8", "remote_address=::ffff:10.9.9.9", True),
        ("client_ip: '::/0'", "client_ip=10.0.0.1", False),
        ("client_ip: 10.0.0.0/8", "client_ip=nonsense", False),
    ],
)
def test_conditions(domain, rule, pair, expected):
    assert bool(names(domain(f"when: {{{rule}}}"), pair)) == expected


def test_one_client_is_one_bucket_however_it_is_spelt(domain):
    rules = domain("per: client_ip")
    ipv4 = [
        "192.0.2.1",
        " 192.0.2.1:443",
        "::ffff:192.0.2.1",
        "[::FFFF:c000:201]:1",
        "192.000.002.001",
    ]
    ipv6 = ["2001:db8::1", "2001:DB8:0:0:ffff::2", "[2001:db8::3]:80", "2001:db8::4%eth0"]

    assert [len(buckets(rules, "client_ip", each)) for each in (ipv4, ipv6)] == [1, 1]
    assert (
        len(buckets(rules, "client_ip", ["192.0.2.1", "192.0.2.2", "2001:db8::", "2001:db8:0:1::"]))
        == 4
    )


def test_prefix_lengths_are_settings(domain):
    rules = domain("per: client_ip", head="ipv4_prefix: 24\nipv6_prefix: 128")

    assert len(buckets(rules, "client_ip", ["192.0.2.1", "192.0.2.2", "::1", "::2"])) == 3


def test_the_client_is_the_rightmost_address_that_is_not_trusted(domain):
    rules = domain("per: client_ip", head="trusted_proxies: [10.0.0.0/8]")
    lists = ["192.0.2.1", "1.1.1.1, 192.0.2.1", "2.2.2.2,192.0.2.1, 10.0.0.1, 10.0.0.2:80"]

    assert len(buckets(rules, "client_ip", lists)) == 1
    assert buckets(rules, "client_ip", ["a, unknown", "b, c, 10.0.0.1"]) == {matches(rules)[0][1]}


def test_a_missing_attribute_is_no_way_out(domain):
    rules = domain("per: [a, b]", "unless: {a: x}")

    assert names(rules) == names(rules, "a=x", "a=y")[1:] == ["l0", "l1"]
    assert names(rules, "a=x") == ["l0"]
    assert matches(rules, "a=1")[0] != matches(rules, "b=1")[0]


def test_the_index_agrees_with_trying_every_limit(domain):
    random = Random(0)
    whens = [
        {
            name: random.sample(["1", "2", "3", "1*"], 2)
            for name in random.sample("abcd", random.randint(1, 3))
        }
        for _ in range(200)
    ]
    rules = domain(*[f"when: {when}" for when in whens])
    for _ in range(200):
        pairs = [(random.choice("abcd"), random.choice(["1", "2", "3", "11"])) for _ in range(4)]
        sent = {*pairs, *((name, "1*") for name, value in pairs if value[0] == "1")}
        expected = [
            f"l{n}"
            for n, when in enumerate(whens)
            if all(any((name, value) in sent for value in values) for name, values in when.items())
        ]
        assert names(rules, *map("=".join, pairs)) == expected


def test_networks_agree_with_the_standard_library():
    random = Random(0)
    listed = [
        f"10.0.{random.randrange(4)}.{random.randrange(256)}/{random.randint(21, 32)}"
        for _ in range(1500)
    ]
    networks = Networks((network(text), n % 50) for n, text in enumerate(listed))
    parsed = [ipaddress.ip_network(text, strict=False) for text in listed]
    for _ in range(100):
        text = f"10.0.{random.randrange(9)}.{random.randrange(256)}"
        client = ipaddress.ip_address(text)
        expected = {n % 50 for n, each in enumerate(parsed) if client in each}
        assert set(networks.covering(address(text.encode()))) == expected


def test_access_is_read_in_order(domain, write):
    write(b"\xef\xbb\xbf# bad ones\r\n198.51.100.0/24 ; note\r\n\r\n2001:db8::/32\r\n", "lists/bad")
    access = (
        "[{allow: 198.51.100.7}, {deny: {file: lists/bad}}, {exempt: [198.0.0.0/8]}, {deny: all}]"
    )
    rules = domain("", head=f"access: {access}")

    def verdict(*addresses):
        try:
            return (
                "limited"
                if names(rules, *[f"client_ip={each}" for each in addresses])
                else "exempt"
            )
        except Denied:
            return "denied"

    addresses = "198.51.100.7", "198.51.100.8", "2001:db8::1", "198.1.1.1", "1.1.1.1", "junk"
    assert list(map(verdict, addresses)) == [
        "limited",
        "denied",
        "denied",
        "exempt",
        "denied",
        "denied",
    ]
    assert (verdict(), verdict("198.1.1.1", "198.51.100.7")) == ("denied", "limited")


@pytest.mark.parametrize(
    ("settings", "calendar"),
    [
        ("rate: 5/month", Calendar("UTC", months=1)),
        ("rate: 5/30d", None),
        ("rate: 5/year", Calendar("UTC", months=12)),
        ("rate: 5/week", Calendar("UTC", days=7)),
        ("rate: 5/day, timezone: america/new york", Calendar("America/New_York", days=1)),
    ],
)
def test_which_fixed_windows_follow_the_calendar(write, settings, calendar):
    path = write(f"{{domain: d, limits: [{{name: n, algorithm: fixed_window, {settings}}}]}}")

    assert load([path]).domains[b"d"].limits[0].calendar == calendar


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("    brust: 5", "5: unknown key `brust`; did you mean `burst`?"),
        ("    rate: 6/m", "5: `rate` is already set on line 4"),
        ("    per:", "5: `per` must not be empty"),
        (
            "    per: user, path",
            "5: `per`: `user, path` is not an attribute's name; write several as [a, b]",
        ),
        ("    per: client-ip", "5: `per`: for `client-ip`, write client_ip"),
        ("    when:", "5: `when` must not be empty"),
        ("    when:\n      method: GET\n      path: login", "7: `path`: `login` must be one path"),
        ("    when: {path: '/a?b=1'}", "5: `path`: `/a?b=1` has a query"),
        ("    when: {path: /a, /b}", "5: `/b`: give a value, or a list"),
        ("    when: {method: 'GET, POST'}", "5: `method`: `GET, POST` is not one method"),
        ("    when: {header: X-Key}", "5: `header`: write header:NAME"),
        (
            "    when: {client_ip: 10.0.0.0/33}",
            "5: `client_ip`: `10.0.0.0/33` needs a prefix length",
        ),
        ("    block_for: 15", "5: `block_for`: `15` is not a duration with a unit"),
        ("    block_for:", "5: `block_for` must not be empty"),
        ("    cost: 6", "5: this limit has room for 5"),
        ("    per: $binary_remote_addr", "5: `per`: for `$binary_remote_addr`, write client_ip"),
        ("    when: {method: GET|POST}", "5: `method`: `GET|POST` is not one method"),
        ("    when: {path: '/users/:id'}", "5: `path`: `/users/:id` has a route parameter"),
        ("    when: {user: !admin }", "5: `!admin` is a YAML tag"),
        ("description: x", "5: unknown key `description`"),
        ("access: [{deny: {file: gone.txt}}]", " its list file"),
        ("    burst: 0", "5: a bucket of size 0 refuses all"),
        ("    burst: 2\n    algorithm: sliding_log", "5: `burst` does not apply to sliding_log"),
        ("    timezone: Berlin", "5: `timezone`: unknown time zone `Berlin`"),
        ("    timezone: UTC", "5: `timezone` needs `algorithm: fixed_window`"),
        ("    reserve: {share: 0.2, when: {a: b}}", "5: `share`: `0.2` is not a percentage"),
        ("    reserve: {share: 90%, when: {a: b}}", "5: this limit has room for 5, and `reserve`"),
        ("    response: {status: 200}", "5: `status` must be from 300 to 599"),
        ('    response: {headers: {A: "b\\r\\nc: d"}}', "5: `A` must be one line"),
        ("    response: {boddy: x}", "5: unknown key `boddy`; did you mean `body`?"),
        ("  - name: a\n    rate: 1/s", "5: the name `a` is also on line 3"),
        ("  - {name: b, rate: 10,000/day}", "5: `rate`: `10` is not a rate"),
        ("  - name: b", "5: a limit needs `rate` or `concurrency`"),
        ("access: [{deny: bad.txt}]", "5: `deny`: `bad.txt` is not an address"),
        ("access: [{deny: all, allow: all}]", "5: each item of `access` has just one"),
        ("descriptors: []", "2: a domain has `limits` or `descriptors`, not both"),
    ],
)
def test_a_mistake_gets_its_line_and_cause(write, lines, expected):
    path = write(f"domain: d\nlimits:\n  - name: a\n    rate: 5/m\n{lines}\n")
    with pytest.raises(RulesError) as caught:
        load([path])

    assert f"{path}:{expected}" in str(caught.value)


def test_a_mistake_in_a_list_file_gets_its_line(domain, write):
    write("10.0.0.1\n10.0.0.256\n", "bad.txt")

    with pytest.raises(RulesError, match=r"bad.txt:2: `10.0.0.256` is not an address"):
        domain(head="access: [{deny: {file: bad.txt}}]")


def test_replaced_rules_are_freed_without_the_cycle_collector():
    examples = [ROOT / "examples/rules"]
    load(examples)
    gc.collect()
    gc.disable()
    try:
        load(examples)
        assert gc.collect() < 50
    finally:
        gc.enable()


def test_anchors_have_a_home(domain):
    assert names(domain("<<: *api", head="x-api: &api {when: {path: /api/*}}"), "path=/api/a") == [
        "l0"
    ]


def test_a_shadow_limit_never_makes_a_request_too_large(domain):
    rules = domain("per: id, shadow: true", "", *["shadow: true"] * 300)

    assert names(rules, *[f"id={n}" for n in range(17)]) == ["l1"]


def test_patterns_with_shared_parts_agree_with_trying_each(domain):
    random = Random(0)
    words = ["api", "orgs", "r1", "r2", "r-1", "x"]

    def path(*more):
        return "/" + "/".join(random.choices([*words, *more], k=random.randint(1, 5)))

    patterns = sorted({path("*", "*", "*r1", "r*", "*-*") + "*" for _ in range(400)})
    rules = domain(*[f"when: {{path: '{each}'}}" for each in patterns])
    for asked in (path() for _ in range(300)):
        expected = [f"l{n}" for n, each in enumerate(patterns) if fnmatchcase(asked, each)]
        assert names(rules, f"path={asked}") == expected


def test_a_request_gets_the_same_charges_however_full_the_memos_are(domain, monkeypatch):
    rules = domain("per: [a, client_ip]", "when: {b: x}, per: a", "unless: {b: x}, per: b")
    random = Random(0)
    pool = ["a=1", "a=2", "a=", "b=x", "b=y", "client_ip=192.0.2.1", "method=OPTIONS"]
    requests = [random.choices(pool, k=4) for _ in range(300)]
    remembered = [matches(rules, *each) for each in requests * 2]
    memo.forget_all()
    for budget in memo.CALLERS, memo.PLANS:
        monkeypatch.setattr(budget, "left", -1)

    assert [matches(rules, *each) for each in requests * 2] == remembered
