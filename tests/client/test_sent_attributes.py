"""The adapters send what the rules read, and nothing else."""

import random
from functools import partial

import grpc
import pytest
from fastapi import Depends, FastAPI

from harness.processes import wait_until
from ratekeeper import AsyncClient, Client, asgi, wsgi
from ratekeeper._codec import pairs_of
from ratekeeper._environ import read_environ
from ratekeeper._request_attributes import Wanted
from ratekeeper._scope import read_scope
from ratekeeper.fastapi import rate_limit
from ratekeeper_server.rules.values.attributes import AttributeReader
from tests.client.web import hello_asgi, hello_wsgi, visit, visit_wsgi

SECRETS = {
    "headers": {
        "Authorization": "Bearer s-token",
        "Cookie": "a=s-other; sid=s-sid",
        "X-Key": "s-key",
    },
    "params": {"password": "s-password", "user": "s-user"},
}


def rules(per):
    return f"domain: test\nlimits: [{{name: each, per: {per!r}, rate: 1/d}}]"


@pytest.fixture(params=["asgi", "wsgi", "dependency"])
def site(request, stack):
    """Makes a function that sends requests to an application with one of the adapters."""

    def site(address, **options):
        client = (Client if request.param == "wsgi" else AsyncClient)(
            address, domain="test", timeout=10
        )
        stack.callback(client._close)
        if request.param == "wsgi":
            return partial(visit_wsgi, wsgi.RateLimitMiddleware(hello_wsgi, client, **options))
        if request.param == "asgi":
            return partial(visit, asgi.RateLimitMiddleware(hello_asgi, client, **options))
        app = FastAPI(dependencies=[Depends(rate_limit(client, **options))])
        app.get("/")(lambda: "hello")
        return partial(visit, app)

    return site


@pytest.fixture
def relay(impostor, stack):
    """Starts a server that records each check's bytes, and passes it to the chosen instance."""

    def relay(choose):
        seen = []

        def answer(request, context):
            seen.append(request)
            is_many = request.startswith(b"\n") and not request.startswith(b"\n\x04test")
            with grpc.insecure_channel(choose().grpc) as channel:
                method = "CheckMany" if is_many else "Check"
                return channel.unary_unary(f"/ratekeeper.v1.Limiter/{method}")(request, timeout=10)

        return impostor(answer), seen

    return relay


@pytest.mark.parametrize(
    ("per", "options", "sent"),
    [
        (["path"], {}, ""),
        (["cookie:sid", "query:user", "header:X-Key"], {}, "sid user key"),
        (["header:Authorization", "header:Cookie"], {}, "token other sid"),
        (["header:Authorization", "cookie:sid", "header:X-Key"], {"headers": ["X-Key"]}, "key"),
    ],
)
def test_a_secret_leaves_only_if_a_rule_reads_it(serve, relay, site, per, options, sent):
    service = serve(rules(per))
    address, seen = relay(lambda: service)
    get = site(address, attributes=lambda _: {"unread": "s-own"}, **options)

    assert [get(**SECRETS).status_code for _ in range(2)] == [200, 429]
    names = "token", "other", "sid", "key", "password", "user", "own"
    assert {name for name in names if f"s-{name}".encode() in b"".join(seen)} == {
        *sent.split(),
        "own",
    }


def test_no_request_is_judged_without_a_header_that_a_reload_adds(serve, write, site):
    service = serve("domain: test\nlimits: [{name: old, rate: 100000/d}]")
    get, keys = site(service.grpc), iter(range(100_000))

    def limit_met():
        reply = get(headers={"X-Key": str(next(keys))})
        assert reply.status_code == 200
        return reply.headers["ratelimit"].split(";")[0]

    assert limit_met() == '"old"'
    closed = '  - {name: keyless, unless: {"header:X-Key": "*"}, rate: 0/s}'
    write(f"domain: test\nlimits:\n  - {{name: new, rate: 100000/d}}\n{closed}")
    wait_until(lambda: limit_met() == '"new"')
    assert get().status_code == 429


def test_instances_whose_rules_differ_each_get_what_they_read(serve, write, relay, site):
    text = 'domain: test\nlimits: [{name: closed, unless: {"header:%s": "*"}, rate: 0/s}]'
    instances = [serve(write(text % name, f"{name}.yaml")) for name in ("a", "b")]
    address, _ = relay(partial(random.Random(1).choice, instances))
    get = site(address)

    for number in map(str, range(20)):
        assert get(headers={"a": number, "b": number}).status_code == 200
    assert get().status_code == 429


NAMES = [
    *("method", "host", "path", "client_ip", "header:cookie", "header:x-a", "header:content-type"),
    *(
        "cookie:a",
        "cookie:b",
        "cookie:é",
        "query:a",
        "query:b",
        "query:a+b",
        "query:a b",
        "query:é",
    ),
]
PIECES = [
    *(b"a", b"b", b"c", b"a=", b"b=", b"=", b";", b"; ", b",", b", ", b" ", b"\t", b'"', b"\\"),
    *(b"&", b"&", b"+", b"%61", b"%2B", b"%20", b"%", b"?", b"#", "é".encode(), b"%C3%A9", b"\xff"),
]


@pytest.mark.parametrize("seed", range(4))
def test_the_service_reads_the_same_from_what_is_left(seed):
    rng = random.Random(seed)

    def text():
        return b"".join(rng.choices(PIECES, k=rng.randrange(12)))

    def values(reader, attributes):
        pairs = pairs_of(attributes)
        raw = [(name.encode(), v if isinstance(v, bytes) else v.encode()) for name, v in pairs]
        return {each for found in reader.read(raw).values() for each in found}

    for _ in range(2500):
        reader = AttributeReader([each.encode() for each in rng.sample(NAMES, rng.randrange(6))])
        wanted = Wanted(frozenset(each.decode() for each in reader.needs), None)
        names = b"Cookie", b"cookie", b"x-a", b"host", b"x-forwarded-for", b"content-type"
        headers, query = [(name, text()) for name in rng.choices(names, k=4)], text()
        scope = {"path": "/p", "query_string": query, "headers": headers, "client": ("::1", 1)}
        environ = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": "/p",
            "QUERY_STRING": query.decode("latin-1"),
        }
        for name, value in headers:
            key = name.decode().upper().replace("-", "_")
            environ[key if key == "CONTENT_TYPE" else f"HTTP_{key}"] = value.decode("latin-1")

        for read, request in (read_scope, scope), (read_environ, environ):
            whole = values(reader, read(request, Wanted(None, None)))
            left = values(reader, read(request, wanted))
            # The service stops at a fragment, but some applications read the fields after it.
            assert left >= whole if b"#" in query else left == whole, request
