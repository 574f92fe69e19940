"""A line is read right or counted as unreadable, in every format and inside every wrapper."""

import json

import pytest

from ratekeeper_server.replay.log import LogReader
from ratekeeper_server.rules.values.addresses import address
from tests.lua.calls import START_US
from tests.replay.lines import (
    CLOUDFRONT_HEADER,
    alb,
    cloudfront,
    combined,
    envoy,
    envoy_gateway,
    haproxy,
    istio,
    json_line,
)

WANTED = b"client_ip", b"method", b"path", b"status", b"host"
TIME = "2026-03-01T09:00:00.123456789Z"
DURATIONS_US = {combined: None, cloudfront: None} | dict.fromkeys(
    (envoy, istio, envoy_gateway, haproxy, alb), 3000
)
PREFIXES = (
    "",
    "nginx-1  | ",
    "\x1b[36mweb_1  |\x1b[0m ",
    "\x1b[36mweb-1  | \x1b[0m",
    f"web.1.x7@node-2    | {TIME} ",
    "[pod/web-5d9/nginx] ",
    f"[pod/web-5d9/nginx] {TIME} ",
    f"{TIME} stdout F ",
    "Mar  1 09:00:00 edge nginx: ",
    "<134>Mar 11 09:00:00 haproxy[12]: ",
    "2026-03-01T09:00:00+0100 10.0.0.9 docker/web[12]: ",
    "Sun 2026-03-01 09:00:00 CET edge compose[7]: web-1  | ",
    "1772355600.123456 edge web[7]: ",
    "[  12.123456] edge web[7]: ",
    f"<134>1 {TIME} edge haproxy 12 - - ",
    f'<134>1 {TIME} edge web - - [origin a="b\\]"] ',
    "<6>",
)


def docker(text, stream="stdout"):
    return json.dumps({"log": text, "stream": stream, "time": TIME})


def journald(message, **more):
    return json.dumps({"__REALTIME_TIMESTAMP": "1772355600000000", "MESSAGE": message, **more})


@pytest.fixture
def read(write):
    """Return the entries of some lines, and how many were skipped for each reason."""

    def read(*lines):
        reader = LogReader(WANTED, None)
        entries = list(reader.entries(str(write("\n".join(lines).encode(), "access.log"))))
        return entries, {each.reason: each.lines for each in reader.skipped.values()}

    return read


@pytest.mark.parametrize("client", ["198.51.100.7", "2001:db8::7"])
@pytest.mark.parametrize("form", DURATIONS_US)
def test_every_format_says_the_same_inside_every_wrapper(read, form, client):
    has_brackets = ":" in client and form in (istio, envoy_gateway)
    line = form(0, f"[{client}]" if has_brackets else client, "/a%2Fb?c=d")
    lines = [prefix + line for prefix in PREFIXES]
    lines += docker(line + "\n"), journald(line), journald(list(line.encode()))
    entries, skipped = read(*CLOUDFRONT_HEADER, *lines)

    assert (len(entries), skipped) == (len(lines), {})
    for time_us, duration_us, fields in entries:
        assert (time_us, duration_us) == (START_US, DURATIONS_US[form])
        assert address(fields[b"client_ip"]) == address(client.encode())
        assert [fields[name] for name in WANTED[1:4]] == [b"GET", b"/a%2Fb?c=d", b"200"]
        assert form in (combined, haproxy) or fields[b"host"].startswith(b"shop.test")


@pytest.mark.parametrize(
    ("line", "hops"),
    [
        (combined(0, "192.0.2.9, 10.0.0.1"), "192.0.2.9, 10.0.0.1"),
        (combined(0, '"unknown,192.0.2.9"'), "unknown,192.0.2.9"),
        (combined(0, '"192.0.2.9, 10.0.0.2" 10.0.0.1'), "192.0.2.9, 10.0.0.2,10.0.0.1"),
        (combined(0, "10.0.0.1") + ' "unknown, 192.0.2.9"', "unknown, 192.0.2.9,10.0.0.1"),
        (combined(0) + ' "0.003"', "192.0.2.1"),
        (combined(0, "shop.test 192.0.2.9"), "192.0.2.9"),
        (combined(0, "dialup-7.example.net"), "dialup-7.example.net"),
        (combined(0, "unix:"), "unix:"),
        (combined(0).replace("200 5", "- -"), "192.0.2.1"),
        (combined(0).replace("- -", "ident a[b"), "192.0.2.1"),
        (istio(0, "10.0.0.1", forwarded="192.0.2.9"), "192.0.2.9,10.0.0.1:4711"),
        (istio(0, "192.0.2.9", forwarded="192.0.2.9,10.0.0.1", port=0), "192.0.2.9"),
        (combined(0, "::1:5") + ' "::1"', "::1,::1:5"),
        (cloudfront(0, "10.0.0.1", forwarded="192.0.2.9"), "192.0.2.9,10.0.0.1"),
        (
            json.dumps(
                {"date": "2026-01-01", "time": "00:00:00", "c-ip": "::1", "cs-uri-stem": "/"}
            ),
            "::1",
        ),
    ],
)
def test_the_client_is_the_list_that_a_gateway_would_send(read, line, hops):
    ((_, _, fields),), _ = read(*CLOUDFRONT_HEADER, line)
    assert fields[b"client_ip"] == hops.encode()


@pytest.mark.parametrize(
    "line",
    [
        *(
            prefix + combined(0)
            for prefix in ("web ", "web-5d9 nginx ", "web - ", "10.0.0.1 ", "10.0.0.1 - ", "a.log:")
        ),
        "Mar  1 09:00:00 edge nginx: message repeated 3 times: [ " + combined(0) + "]",
        combined(0, "192.0.2.1 shop.test"),
        haproxy(0).replace("GET / HTTP/1.1", "<BADREQ>"),
        haproxy(0)[:-5],
        alb(0).replace("GET", "-"),
        cloudfront(0),
        envoy_gateway(0, path=None, method=None),
        json_line(0, request=""),
        json.dumps({"time": TIME, "host": "edge", "msg": "started"}),
        docker("worker 7 started\n"),
        journald(None),
        "a | " * 100 + combined(0),
    ],
)
def test_a_line_in_doubt_is_counted_and_not_guessed_at(read, line):
    entries, skipped = read(line)
    assert (entries, sum(skipped.values())) == ([], 1)


def test_cloudfront_rows_without_a_header_need_all_the_standard_columns(read):
    row = "2026-01-01\t00:00:00\tLAX1\t5\t192.0.2.1\tGET\td1\t/a\t200" + "\t-" * 24
    ((_, _, fields),), skipped = read(row, row + "\t-")
    assert fields == dict(zip(WANTED, (b"192.0.2.1", b"GET", b"/a", b"200"), strict=False))
    assert sum(skipped.values()) == 1


def test_quotes_in_a_user_agent_cannot_choose_the_host(read):
    ((_, _, fields),), _ = read(istio(0).replace("curl", 'a" "b" "other.test" "c'))
    assert b"host" not in fields
    assert fields[b"client_ip"] == b"192.0.2.1:4711"


def test_the_pieces_of_a_long_line_are_joined(read):
    line = combined(0, agent="x" * 20_000)
    start, end = line[:16_384], line[16_384:]
    entries, skipped = read(
        *(f"{TIME} stdout P {line[:10]}", f"{TIME} stderr F oops", f"{TIME} stdout P {line[10:]}"),
        f"{TIME} stdout F",
        *(docker(start), docker("oops\n", "stderr"), docker(end + "\n")),
        *(journald(start, CONTAINER_PARTIAL_MESSAGE="true"), journald(end)),
        *[f"{TIME} stdout P {start}"] * 9,
        f"{TIME} stdout F {end}",
        f"{TIME} stdout P {start}",
    )
    assert entries == read(line)[0] * 3
    assert list(skipped.values()) == [2, 1, 1]
    assert list(skipped)[1:] == [
        "longer than 128 KiB",
        "it is the start of a line whose end is missing",
    ]
