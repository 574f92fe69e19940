"""Writes a request as each server logs it. `at` is in seconds from the start of 2026."""

import json
from datetime import UTC, datetime

from ratekeeper_server.model import SECOND_US
from tests.lua.calls import START_US

START = START_US // SECOND_US
CLOUDFRONT_HEADER = (
    "#Version: 1.0",
    "#Fields: date time c-ip cs-method cs(Host) cs-uri-stem sc-status cs(User-Agent) cs-uri-query"
    " x-host-header x-forwarded-for",
)


def moment(at):
    return datetime.fromtimestamp(START + at, UTC)


def combined(at, client="192.0.2.1", path="/", agent="curl"):
    return f'{client} - - [{moment(at):%d/%b/%Y:%T %z}] "GET {path} HTTP/1.1" 200 5 "-" "{agent}"'


def envoy(at, client="192.0.2.1", path="/", duration=3):
    return (
        f'[{moment(at).isoformat()}] "GET {path} HTTP/2" 200 - 0 5 {duration} 2 "{client}" "curl"'
        ' "id" "shop.test" "10.0.0.1:80"'
    )


def istio(at, client="192.0.2.1", path="/", forwarded="-", port=4711):
    start = envoy(at, forwarded, path).replace("200 -", '200 - via_upstream - "-"')
    return f"{start} inbound|80|| 127.0.0.6:999 10.0.0.1:80 {client}:{port} - default"


def json_line(at, client="192.0.2.1", **fields):
    return json.dumps({"time": START + at, "remote_addr": client, **fields})


def envoy_gateway(at, client="192.0.2.1", path="/", method="GET"):
    return json.dumps(
        {
            ":authority": "shop.test",
            "downstream_remote_address": f"{client}:4711",
            "duration": 3,
            "method": method,
            "response_code": 200,
            "start_time": moment(at).isoformat(),
            "x-envoy-origin-path": path,
            "x-forwarded-for": client,
        }
    )


def haproxy(at, client="192.0.2.1", path="/"):
    return (
        f"{client}:4711 [{moment(at):%d/%b/%Y:%T}.000] web~ app/one 0/0/1/2/3 200 5 - - ----"
        f' 1/1/0/0/0 0/0 {{shop.test|a b}} "GET {path} HTTP/1.1"'
    )


def alb(at, client="192.0.2.1", path="/"):
    return (
        f"h2 {moment(at + 0.003):%FT%T.%fZ} app/shop/1f {client}:4711 10.0.0.1:80 0.001 0.002 0.000"
        f' 200 200 9 5 "GET https://shop.test:443{path} HTTP/2.0" "curl" - - arn:aws:group "Root=1"'
        f' "shop.test" "-" 0 {moment(at):%FT%T.%fZ} "forward" "-" "-"'
    )


def cloudfront(at, client="192.0.2.1", path="/", forwarded="-"):
    stem, _, query = path.replace("%", "%25").partition("?")
    return (
        f"{moment(at):%F\t%T}\t{client}\tGET\td1.cloudfront.net\t{stem}\t200\ta%20b\t{query or '-'}"
        f"\tshop.test\t{forwarded}"
    )
