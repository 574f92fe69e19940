"""ShouldRateLimit over grpcio, for rule files in envoyproxy/ratelimit's format."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ratekeeper.v1.envoy_pb2 import Unit
from tests.calls import (
    METHOD,
    OK,
    OVER,
    ask,
    channel,
    descriptor,
    error_of,
    method,
    metric,
    passes,
    remaining,
    request,
)

RULES = """
domain: test
descriptors:
  - {key: user, rate_limit: {unit: day, requests_per_unit: 2, name: users}}
  - {key: user, value: ops}
  - {key: user, value: root, rate_limit: {unlimited: true}}
  - {key: user, value: "bot-*", rate_limit: {unit: day, requests_per_unit: 3}}
  - {key: user, value: "bot-*-x", rate_limit: {unit: day, requests_per_unit: 4}}
  - {key: user, value: "*ab*ba", rate_limit: {unit: day, requests_per_unit: 5}}
  - {key: user, value: 007, rate_limit: {unit: day, requests_per_unit: 7}}
  - {key: user, value: no, rate_limit: {unit: DAY}}
  - {key: user_id, rate_limit: {unit: week, requests_per_unit: 010}}
  - {key: "x-*", rate_limit: {unit: month, requests_per_unit: 9}}
  - key: team
    rate_limit: {unit: day, requests_per_unit: 20}
    descriptors:
      - {key: path, rate_limit: {unit: day, requests_per_unit: 1}}
  - key: team
    value: red
    descriptors: [{key: job, rate_limit: {unit: day, requests_per_unit: 6}}]
  - key: bucket
    value: img/*
    share_threshold: true
    descriptors: [{key: verb, rate_limit: {unit: day, requests_per_unit: 10}}]
  - {key: vip, rate_limit: {unit: year, requests_per_unit: 50, replaces: [{name: users}]}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: day, requests_per_unit: 1}}
  - {key: model, quota_mode: true, rate_limit: {unit: day, requests_per_unit: 1}}
  - {key: long, rate_limit: {unit: day, unit_multiplier: 3, requests_per_unit: 8}}
  - {key: group, rate_limit: {rate: 10/d, algorithm: sliding_log}}
  - {key: route, rate_limit: {rate: 3/d}}
  - {key: steady, rate_limit: {rate: 20/10h, burst: 2}}
  - {key: fast, rate_limit: {rate: 5/100ms}}
  - {key: bytes, rate_limit: {rate: "10,000,000,000/day"}}
  - {key: slot, rate_limit: {concurrency: 1}}
  - key: shed
    rate_limit: {rate: 2/d, reserve: {share: 50%, when: {tier: gold}}, response: {body: busy}}
  - {key: guess, rate_limit: {rate: 1/d, block_for: 7d}}
"""


def summary(reply):
    return [(status.code, status.limit_remaining) for status in reply.statuses]


@pytest.mark.parametrize(
    ("entries", "count"),
    [
        ("user=kim", 2),
        ("user=", 2),
        ("user=OPS", 2),
        ("user=ops", None),
        ("User=kim", None),
        ("user=bot-", 3),
        ("user=bot-1-x", 3),  # the first wildcard in the file
        ("user=bot-*-x", 4),  # unless the value is the pattern itself
        ("user=/ab/ba", 5),
        ("user=aba", 2),
        ("user=007", 7),
        ("user=7", 2),
        ("user=no", 0),
        ("user=id", 2),  # not the rule for the key user_id
        ("user_id=1", 8),
        ("x-anything=1", 9),
        ("team=blue", 20),
        ("team=blue path=/", 1),
        ("path=/ team=blue", None),
        ("team=blue path=/ more=1", None),
        ("team=red", None),
        ("team=red path=/", None),  # no way back to the less specific sibling
        ("team=red job=1", 6),
        ("", None),
    ],
)
def test_which_rule_a_descriptor_meets(service, entries, count):
    [status] = ask(service, entries).statuses

    assert (
        status.current_limit.requests_per_unit if status.HasField("current_limit") else None
    ) == count


def test_a_status_has_the_limit_and_the_end_of_its_window(service, db):
    [status] = ask(service, "user=kim").statuses

    assert MessageToDict(status.current_limit) == {
        "requestsPerUnit": 2,
        "unit": "DAY",
        "name": "users",
    }
    assert status.duration_until_reset.seconds == pytest.approx(-db.time()[0] % 86400, abs=5)


def test_peer_limits_count_every_hit_and_every_repeat(service):
    reply = ask(service, "user=kim", "user=kim", "user=kim", "team=blue", "user=root", "other=1")

    assert reply.overall_code == OVER
    assert summary(reply) == [(OK, 1), (OK, 0), (OVER, 0), (OK, 19), (OK, 2**32 - 1), (OK, 0)]
    assert not passes(service, descriptor("user=kim", cost=0))


def test_costs(service):
    reply = ask(
        service,
        "team=a",
        descriptor("team=b", cost=20),
        descriptor("team=c", cost=0),
        hits_addend=5,
    )

    assert summary(reply) == [(OK, 15), (OK, 0), (OK, 20)]
    assert passes(service, descriptor("team=b", cost=0))  # exactly full
    assert not passes(service, descriptor("team=c", cost=2**64 - 1))
    assert not passes(service, "team=c")


def test_our_limits_are_all_or_nothing(service):
    assert [passes(service, "group=g", "route=r") for _ in range(6)] == [True] * 3 + [False] * 3
    assert remaining(service, "group=g") == 7
    assert not passes(service, descriptor("route=r", cost=0))


def test_a_refusal_of_ours_says_when_a_retry_would_pass(service):
    replies = [ask(service, "steady=1").statuses[0] for _ in range(3)]

    assert [each.duration_until_reset.seconds for each in replies] == pytest.approx(
        [1800, 3600, 1800], abs=5
    )


@pytest.mark.parametrize(
    ("key", "stated"),
    [
        ("steady", {"requestsPerUnit": 20, "unit": "HOUR", "unitMultiplier": 10}),
        ("long", {"requestsPerUnit": 8, "unit": "DAY", "unitMultiplier": 3}),
        ("fast", {"requestsPerUnit": 50, "unit": "SECOND"}),
        ("user_id", {"requestsPerUnit": 8, "unit": "WEEK"}),
        ("bytes", {"requestsPerUnit": 2**32 - 1, "unit": "DAY"}),
        ("slot", {"requestsPerUnit": 1}),
    ],
)
def test_any_period_is_stated_in_envoys_units(service, key, stated):
    assert MessageToDict(ask(service, f"{key}=1").statuses[0].current_limit) == stated


def test_a_shared_threshold_pools_its_descendants(service):
    reply = ask(service, "bucket=img/a verb=get", "bucket=img/b verb=get", "bucket=img/b verb=put")

    assert summary(reply) == [(OK, 9), (OK, 8), (OK, 9)]


def test_a_replaced_limit_is_not_charged(service):
    assert summary(ask(service, "user=kim", "vip=kim")) == [(OK, 0), (OK, 49)]
    assert remaining(service, "user=kim") == 2


def test_a_shadow_limit_neither_refuses_nor_hides_an_enforced_one(service):
    replies = [ask(service, "trial=1", "route=1") for _ in range(5)]

    assert [reply.overall_code for reply in replies] == [OK] * 3 + [OVER] * 2
    assert {summary(reply)[0] for reply in replies} == {(OK, 0)}


def test_quotas_refuse_only_together(service):
    ask(service, "model=big")
    first, second = (ask(service, "model=big", "model=small") for _ in range(2))

    assert (first.overall_code, summary(first)) == (OK, [(OVER, 0), (OK, 0)])
    assert second.overall_code == OVER


def test_an_override_shares_the_count_of_its_unit_only(service):
    def overridden(count, **unit):
        return descriptor("user=kim", limit={"requests_per_unit": count, **unit})

    ask(service, "user=kim", hits_addend=3)
    reply = ask(
        service,
        overridden(100, unit=Unit.DAY),
        overridden(100, unit=Unit.YEAR),
        overridden(100, unit=Unit.YEAR, unit_multiplier={"value": 2**32 - 1}),
    )

    assert summary(reply) == [(OK, 96), (OK, 99), (OK, 99)]
    assert error_of(ask, service, overridden(1)).details() == "a limit override needs a unit"


def test_a_refund_gives_back_and_always_passes(service):
    ask(service, "team=a", hits_addend=30)
    replies = [
        ask(service, descriptor("team=a", cost=cost, is_negative_hits=True)) for cost in (5, 8, 99)
    ]

    assert [summary(reply) for reply in replies] == [[(OK, 0)], [(OK, 3)], [(OK, 20)]]


def test_a_settled_cost_counts_past_the_limit_and_takes_no_slot(service):
    settle = "ratekeeper.settle=1"
    assert passes(service, descriptor("route=1", settle, cost=6), descriptor(settle, "slot=1"))

    assert ask(service, "route=1").statuses[0].duration_until_reset.seconds > 86400
    assert remaining(service, "slot=1") == 1


def test_a_lease_is_released_by_its_id_alone(service):
    lease = ask(service, "slot=1").dynamic_metadata["lease"]
    refused = ask(service, "slot=1")
    assert (refused.overall_code, len(refused.dynamic_metadata)) == (OVER, 0)

    for wrong in "", "?", b"\xff", lease[:-4], lease[:-4] + "AAAA":
        assert passes(service, descriptor(("ratekeeper.lease", wrong)))
    assert passes(service, descriptor("slot=1", is_negative_hits=True))
    assert not passes(service, "slot=1")

    assert passes(service, f"slot=1 ratekeeper.lease={lease}", "route=1")
    assert (remaining(service, "slot=1"), remaining(service, "route=1")) == (1, 2)


def test_odd_values_each_have_a_counter_and_stay_out_of_redis(service, db):
    values = [
        ("a_b", "c"),
        ("a", "b_c"),
        ("1:a", ""),
        ("", "1:a"),
        ("{x}", "\0"),
        (b"\xff", "s3cret"),
    ]
    values += [(b"\xfe", "s3cret"), ("a" * 900_000, "")]

    for expected in True, False:
        assert {passes(service, descriptor(("team", a), ("path", b))) for a, b in values} == {
            expected
        }
    assert [len(key) for key in db.scan_iter()] == [30] * len(values)


def test_unknown_domains_pass_and_are_counted(service):
    before = metric(service, "unmatched_total")

    assert summary(ask(service, "user=no", domain="tset")) == [(OK, 0)]
    assert metric(service, "unmatched_total") == before + 1


@pytest.mark.parametrize(
    ("descriptors", "limit"),
    [
        (["user=kim"] * 257, "256 descriptors"),
        (["a=b " * 4097], "4096 entries"),
        (["user=" + "a" * 2**20], "1048576 bytes"),
    ],
    ids=["descriptors", "entries", "bytes"],
)
def test_a_request_past_a_size_limit_is_refused_not_failed(service, descriptors, limit):
    reply = ask(service, *descriptors)
    as_json = [
        {"entries": [dict(zip(("key", "value"), e.split("="), strict=True)) for e in d.split()]}
        for d in descriptors
    ]

    assert (reply.overall_code, limit in reply.raw_body.decode()) == (OVER, True)
    assert (
        httpx.post(
            f"{service.http}/json", json={"domain": "test", "descriptors": as_json}
        ).status_code
        == 429
    )


def test_the_largest_requests_can_share_a_batch(service):
    sent = [request(*[f"bytes={n}" for n in range(count)]) for count in (127, 256) * 4]
    calls = [method(service).future(each, timeout=10) for each in sent]

    assert [len(call.result().statuses) for call in calls] == [127, 256] * 4


def test_bad_calls_get_errors_and_harm_no_other_call(service):
    raw = channel(service.grpc).unary_unary
    good = request("team=a").SerializeToString()
    calls = [
        raw(METHOD).future(good),
        raw(METHOD).future(b"\xff\xff"),
        raw(METHOD).future(request("a=b", domain="").SerializeToString()),
        raw(METHOD).future(request().SerializeToString()),
        raw("/no.Such/Method").future(good),
        raw(METHOD).future(
            request("a=" + "b" * 9999).SerializeToString(), compression=grpc.Compression.Deflate
        ),
        channel(service.grpc).stream_unary(METHOD).future(iter([good, good])),
        channel(service.grpc).stream_unary(METHOD).future(iter([])),
        raw(METHOD).future(good),
    ]

    assert [call.code().name for call in calls] == [
        *("OK", "INVALID_ARGUMENT", "INVALID_ARGUMENT", "INVALID_ARGUMENT"),
        *("UNIMPLEMENTED", "UNIMPLEMENTED", "INTERNAL", "INTERNAL", "OK"),
    ]
    assert remaining(service, "team=a") == 18


def test_grpcurl_needs_no_proto_files(service, program):
    def grpcurl(*arguments, data="{}"):
        command = [program("grpcurl"), "-plaintext", "-d", data, service.grpc, *arguments]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout

    sent = {"domain": "test", "descriptors": [{"entries": [{"key": "user", "value": "kim"}]}]}

    assert "envoy.service.ratelimit.v3.RateLimitService" in grpcurl("list")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check")
    assert '"users"' in grpcurl(METHOD[1:], data=json.dumps(sent))
    assert remaining(service, "user=kim") == 1


def test_health(service):
    check = health_pb2_grpc.HealthStub(channel(service.grpc)).Check
    for name in "", "ratelimit", "envoy.service.ratelimit.v3.RateLimitService":
        assert check(health_pb2.HealthCheckRequest(service=name)).status == 1
    assert error_of(check, health_pb2.HealthCheckRequest(service="x")).code().name == "NOT_FOUND"
    assert [httpx.get(service.http + path).text for path in ("/healthcheck", "/livez")] == [
        "OK"
    ] * 2


def test_json_takes_both_spellings_and_shares_the_count(service):
    entries = [{"key": "team", "value": "é"}]
    replies = [
        httpx.post(
            f"{service.http}/json",
            json={"domain": "test", "descriptors": [{"entries": entries}], name: 8},
        )
        for name in ("hits_addend", "hitsAddend", "hitsAddend")
    ]

    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert replies[1].json()["statuses"][0]["limitRemaining"] == 4
    assert replies[2].json()["overallCode"] == "OVER_LIMIT"
    assert not passes(service, "team=é")


@pytest.mark.parametrize("value", [rb"\ud800", b"\xff", rb"\u0000"])
def test_json_counts_text_that_is_not_unicode(service, value):
    body = (
        b'{"domain": "test", "descriptors": [{"entries": [{"key": "user", "value": "%b"}]}]}'
        % value
    )

    assert [httpx.post(f"{service.http}/json", content=body).status_code for _ in range(3)] == [
        200,
        200,
        429,
    ]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "line 1"),
        ("[]", "expected an object"),
        ("[" * 1_000_000, "Stack overflow"),
        ('{"domain": 5}', '"domain" must be a string'),
        ('{"domian": "test"}', "domian"),
        ('{"\\ud800": 1}', "not a RateLimitRequest"),
        ('{"domain": "test", "descriptors": [5]}', "descriptors"),
        ('{"descriptors": [{"limit": {"unit": 1e400}}]}', "not a RateLimitRequest"),
        ('{"descriptors": [["\\ud800"]]}', "not a RateLimitRequest"),
        ('{"domain": "test"}', "descriptor list must not be empty"),
    ],
    ids=range(10),
)
def test_bad_json_gets_its_cause(service, body, cause):
    reply = httpx.post(f"{service.http}/json", content=body)

    assert (reply.status_code, cause in reply.text) == (400, True), reply.text


def test_optional_headers_and_metadata(serve):
    service = serve(
        """
        domain: test
        descriptors:
          - key: a
            rate_limit: {unit: day, requests_per_unit: 9}
            metadata: {x: {n: 1.5}, y: on, z: .inf}
          - {key: b, rate_limit: {unit: day, requests_per_unit: 5}, metadata: {x: {n: 2, s: "2"}}}
        """,
        "--envoy-headers",
        "--envoy-metadata",
    )
    reply = ask(service, "a=1", descriptor("b=2", cost=1), hits_addend=3)

    assert [(h.key, h.value) for h in reply.response_headers_to_add][:2] == [
        *(("RateLimit-Limit", "5"), ("RateLimit-Remaining", "4"))
    ]
    assert MessageToDict(reply.dynamic_metadata) == {
        "domain": "test",
        "descriptors": [{"entries": ["a=1"]}, {"entries": ["b=2"], "hitsAddend": 1}],
        "hitsAddend": 3,
        "metadata": {"x": {"n": 1.5, "s": "2"}, "y": True, "z": ".inf"},
    }


def test_concurrent_callers_through_two_instances_get_exactly_the_limit(serve):
    limits = {
        **{
            name: f"rate: 100/y, algorithm: {name}"
            for name in ("token_bucket", "sliding_log", "sliding_window", "fixed_window")
        },
        "semaphore": "concurrency: 100",
    }
    nodes = ", ".join(f"{{key: {name}, rate_limit: {{{text}}}}}" for name, text in limits.items())
    instances = [serve(f"{{domain: test, descriptors: [{nodes}]}}") for _ in range(2)]

    with ThreadPoolExecutor(32) as pool:
        for name in limits:
            verdicts = pool.map(passes, instances * 200, [f"{name}=1"] * 400)
            assert (name, sum(verdicts)) == (name, 100)


def test_a_rate_limit_block_takes_reserve_response_and_block_for(service):
    replies = [ask(service, "shed=1", f"tier={tier}") for tier in ("free", "free", "gold", "gold")]
    assert [reply.overall_code for reply in replies] == [OK, OVER, OK, OVER]
    assert (replies[1].raw_body, replies[1].dynamic_metadata["status"]) == (b"busy", 503)

    ask(service, "guess=1")
    assert ask(service, "guess=1").statuses[0].duration_until_reset.seconds == 7 * 86400


def test_gzip_is_read_within_the_size_limit(service):
    def zipped(size):
        asked = request("team=a", "other=" + "b" * size)
        return method(service)(asked, compression=grpc.Compression.Gzip, timeout=10)

    within, beyond = zipped(1_000_000), zipped(30_000_000)
    assert (within.overall_code, len(within.statuses)) == (OK, 2)
    assert beyond.overall_code == OVER and b"1048576 bytes" in beyond.raw_body
