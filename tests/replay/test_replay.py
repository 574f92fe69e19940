import gzip
import json
import re
from random import Random

import pytest

from ratekeeper_server.charges import TAKE
from ratekeeper_server.model import SECOND_US, Calendar
from ratekeeper_server.replay.judge import Judge, Step
from ratekeeper_server.replay.log import LogReader
from ratekeeper_server.replay.times import Unreadable, time_us
from tests.command_line import run, run_json
from tests.lua.calls import ALGORITHMS, START_US, Lua, Request, limit
from tests.replay.lines import START, combined, envoy, json_line

PER_CLIENT = "{name: client, per: client_ip, rate: 2/m, algorithm: sliding_log}"


@pytest.fixture
def arguments(write):
    def arguments(limits, lines, more=""):
        form = "descriptors" if "key:" in limits else "limits"
        rules = write(f"domain: shop\n{form}: [{limits}]\n{more}")
        return "replay", rules, "--log", write("\n".join(lines).encode(), "access.log")

    return arguments


def test_reports_who_and_when_whatever_the_order_and_format(arguments):
    lines = [
        *(combined(60), envoy(0), json_line(59.999), combined(1), envoy(2)),
        *(combined(5, "192.0.2.2"), combined(5, "203.0.113.7"), combined(5, "10.0.0.1")),
        *("", "garbage", '{"time": ', combined(0).replace("GET / HTTP/1.1", r"\x16\x03")),
    ]
    access = "access: [deny: 203.0.113.7, exempt: 10.0.0.0/8]"
    report = run_json(*arguments(PER_CLIENT, lines, access), "--fail-above", "2", code=3)
    totals = "requests", "allowed", "refused", "denied", "unmatched", "unreadable"
    assert [report[each] for each in totals] == [8, 5, 3, 1, 1, 3]
    assert report["unreadable_reasons"][0]["first"].endswith("access.log:10")
    (client,) = report["limits"]
    counts = "requests", "refused", "callers", "callers_refused", "sparing_rate"
    assert [client[each] for each in counts] == [6, 2, 2, 1, "4/m"]
    assert client["most_refused"] == [
        {
            "caller": "client_ip=192.0.2.1",
            "refused": 2,
            "first_refused": "2026-01-01T00:00:02Z",
            "last_refused": "2026-01-01T00:00:59.999Z",
            "peak_rate": "4/m",
        }
    ]


def test_gzip_on_standard_input_and_several_logs(arguments):
    zipped = gzip.compress(f"{combined(0)}\r{combined(1)}\r\n".encode())
    command = *arguments(PER_CLIENT, [combined(2)]), "--log", "-", "--fail-above", "1"
    assert run(*command, stdin=zipped)[0].startswith("1 of 3 requests would have been refused")
    assert "standard input: Compressed file ended" in run(*command, stdin=zipped[:-9], code=1)[1]


def test_shadow_bans_and_all_or_nothing(arguments):
    limits = """
        {name: login, when: {path: /login}, per: client_ip, rate: 1/s, block_for: 1m},
        {name: site, rate: 4/h, algorithm: fixed_window},
        {name: trial, per: "query:k", rate: 1/h, shadow: true}"""
    logins = [combined(at, path="/login?k=a&k=b") for at in (0, 0, 30, 61)]
    report = run_json(*arguments(limits, logins + [combined(62)] * 3))
    assert (report["refused"], report["shadow_refused"]) == (3, 2)
    assert {each["name"]: (each["requests"], each["refused"]) for each in report["limits"]} == {
        "login": (4, 2),
        "site": (7, 1),
        "trial": (7, 5),
    }


def test_the_sparing_rate_spares_all_but_one_in_a_thousand(arguments):
    lines = [combined(n / 10, f"11.0.{n >> 8}.{n & 255}") for n in range(998)]
    lines += [combined(55 + n, "192.0.2.1") for n in range(9)] + [combined(0, "192.0.2.2")] * 50
    algorithms = "token_bucket", "sliding_log", "sliding_window", "fixed_window"
    rule = "{name: %s, algorithm: %s, per: client_ip, rate: %s, shadow: true},"
    first = run_json(*arguments("".join(rule % (a, a, "1/m") for a in algorithms), lines))
    rates = {each["name"]: each["sparing_rate"] for each in first["limits"]}
    assert rates == dict.fromkeys(algorithms, "9/m") | {"fixed_window": "5/m"}
    second = run_json(*arguments("".join(rule % (a, a, rates[a]) for a in algorithms), lines))
    assert [each["callers_refused"] for each in second["limits"]] == [1] * 4


def test_slots_are_held_for_as_long_as_envoy_says(arguments):
    lines = [envoy(at, duration=1000) for at in (0, 0.5, 0.999, 1)]
    assert run_json(*arguments("{name: pool, concurrency: 1}", lines))["refused"] == 2


def test_warns_of_what_the_log_lacks(arguments):
    limits = """
        {name: api, per: "header:X-Api-Key", rate: 10/s, burst: 1},
        {name: search, when: {"query:q": "*"}, rate: 1/s},
        {name: pool, concurrency: 1}"""
    output, errors = run(*arguments(limits, [combined(0)] * 2))
    assert "api (log lacks header:x-api-key)" in output
    assert "no header:x-api-key, needed by `api`" in errors
    assert "no query:q, needed by `search`" in errors
    assert "left out `pool`" in errors
    assert "overstates the refusals of `api`" in errors


def test_descriptors_are_guessed_or_stated(arguments):
    tree = """
        {key: remote_address, rate_limit: {unit: minute, requests_per_unit: 3}},
        {key: generic_key, value: api, descriptors: [
            {key: token, rate_limit: {unit: minute, requests_per_unit: 1}}]}"""
    command = arguments(tree, [json_line(n, f"192.0.2.1:{n}", auth="t") for n in range(5)])
    guessed = run_json(*command)
    assert guessed["refused"] == 2
    assert "(generic_key,token)" in guessed["warnings"][0]
    assert run_json(*command, "--descriptor", "generic_key=api,token=@auth")["refused"] == 4


def test_values_are_masked_and_stay_text(arguments, tmp_path):
    secret = "s3cret</script><img src=x>\x1b[2J"
    limits = """
        {name: masked, per: user, rate: 0/s},
        {name: "<b>open", per: plan, rate: 0/s, show_values: true}"""
    page = tmp_path / "report.html"
    command = *arguments(limits, [json_line(0, uid=secret, plan="gold")]), "--map", "user=uid"
    everything = "".join(run(*command, "--html", page)) + page.read_text()
    assert "s3cret" not in everything
    assert re.search(r"user=#\w{8}", everything)
    assert "plan=gold" in everything

    output, _ = run(*command, "--html", page, "--show-values")
    assert r"user='s3cret</script><img src=x>\x1b[2J...#" in output
    text = page.read_text()
    assert r"s3cret&lt;/script&gt;&lt;img src=x&gt;\x1b[2J" in text
    assert not re.search(r"<img|<b>|<link|<script src|@import", text)


def test_memory_goes_to_counts_in_force_and_none_is_dropped(arguments):
    lines = [combined(n, f"11.0.{n >> 8}.{n & 255}") for n in range(36_000)]
    lines += [combined(at, path="/rare") for at in (0, 36_000)]
    limits = """
        {name: brief, per: client_ip, rate: 1/s},
        {name: rare, when: {path: /rare}, rate: 1/d, algorithm: sliding_log}"""
    assert run_json(*arguments(limits, lines), "--max-memory", "4")["refused"] == 1
    command = arguments(limits.replace("1/s", "1/d"), lines)
    assert "raise --max-memory" in run(*command, "--max-memory", "4", code=1)[1]


def test_a_log_with_no_request_is_an_error(arguments):
    _, errors = run(*arguments(PER_CLIENT, ['{"at": 1, "token": "s3cret"}']), code=1)
    assert "access.log:1: no field is known as its time; name it with --map time=FIELD" in errors
    assert "s3cret" not in errors


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "calendar"])
def test_batches_decide_as_one_call_for_each_request_does(db, algorithm):
    random = Random(algorithm)
    days = limit("fixed_window", "50/d", calendar=Calendar("Asia/Tokyo", days=1))
    limits = [
        days if algorithm == "calendar" else limit(algorithm, "3/s"),
        limit("token_bucket", "5/s", counter=b"other", block_us=SECOND_US, count_denied=True),
    ]
    gaps_us = 0, 1, 999, 100_000, 333_333, SECOND_US, 3500 * SECOND_US
    rows, expected, now_us, lua = [], [], START_US, Lua(db, prefix="single")
    for request in range(400):
        now_us += random.choices(gaps_us, [9, 9, 9, 9, 9, 3, 3])[0]
        met = [(number, random.choice([b"a", b"b"])) for number in range(random.randint(1, 2))]
        rows += [(now_us, request, number, subject, 0, number, 0) for number, subject in met]
        charges = [(limits[number], subject, 1, TAKE) for number, subject in met]
        expected += lua.batch([Request(charges, max_delay_us=500_000)], now_us)[0]
    db.flushall()

    decided = Judge(db, list(map(Step, limits)), 500_000, 1 << 30).decide(rows)
    assert [each for run, outcomes in decided for each in outcomes[: len(run)]] == expected
    assert 0 < sum(each.allowed for each in expected) < len(expected)
    # However slowly a replay runs, Redis's clock ends no count.
    assert min(map(db.ttl, db.keys())) > 10 * 365 * 86_400


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (
            r'192.0.2.1 - ann lee [01/Jan/2026:01:00:00 +0100] "GET /a\x22b HTTP/1.0" 200 -',
            {"client_ip": "192.0.2.1", "user": "ann lee", "path": '/a"b'},
        ),
        (
            "shop.test:443 " + combined(0, agent=r"a \"b\""),
            {"host": "shop.test", "client_ip": "192.0.2.1", "header:user-agent": 'a "b"'},
        ),
        (combined(0, "::1") + ' "192.0.2.9"', {"client_ip": "192.0.2.9,::1"}),
        ("\ufeff" + envoy(0), {"client_ip": "192.0.2.1", "host": "shop.test"}),
        (envoy(0).replace("200 -", '200 - via_upstream - "-"'), {"client_ip": "192.0.2.1"}),
        (
            json_line(0, request="POST /a?b HTTP/1.1", http_x_api_key="k", user=7),
            {"method": "POST", "path": "/a?b", "header:x-api-key": "k", "user": "7"},
        ),
        (
            json.dumps({"ts": START, "request": {"uri": "/a", "headers": {"X-Api-Key": ["k"]}}}),
            {"path": "/a", "header:x-api-key": "k"},
        ),
        (
            json.dumps({"StartUTC": "2026-01-01T00:00:00.000000001Z", "ClientHost": "192.0.2.1"}),
            {"client_ip": "192.0.2.1"},
        ),
    ],
)
def test_reads_the_usual_dialects(write, line, fields):
    wanted = {name.encode(): value.encode() for name, value in fields.items()}
    log = write(f"{line}\n{'x' * 300_000}\n".encode(), "access.log")
    reader = LogReader(wanted, None)
    ((at_us, _, found),) = reader.entries(str(log))
    assert at_us == START_US
    assert found.items() >= wanted.items()
    assert [each.lines for each in reader.skipped.values()] == [1]


def test_unix_times_in_any_unit_and_no_guessing_at_dates():
    assert {time_us(str(START * 1000**power)) for power in range(4)} == {START_US}
    for text in "01/02/2026 10:00", "2026-01-02", "0", "nan", "inf", "9999-01-01T00:00:00Z":
        with pytest.raises(Unreadable):
            time_us(text)
