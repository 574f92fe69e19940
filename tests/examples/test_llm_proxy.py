"""examples/llm-proxy under uvicorn, in front of a mock vendor."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from harness.processes import ROOT, child, find_program, free_port, is_listening, wait_until

EXAMPLE = ROOT / "examples/llm-proxy"
RULES = EXAMPLE / "rules.yaml"


class Vendor(BaseHTTPRequestHandler):
    """Streams 360 tokens for a prompt of 12. The prompt can make it fail, or stall at its end."""

    def do_POST(self):
        chat = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = chat["messages"][0]["content"]
        self.server.prompts.append(prompt)
        self.send_response(500 if prompt == "fail" else 200)
        if prompt == "break":
            self.send_header("Content-Length", "1000000")
        self.end_headers()
        if prompt == "fail":
            return
        self.wfile.write(event(choices=[{"delta": {"content": "word"}}]) * 360)
        if prompt == "leave":
            self.rfile.read()  # This returns when the proxy hangs up.
            self.server.was_left.set()
        elif prompt != "break":
            self.server.may_finish.wait()
            self.wfile.write(event(usage={"prompt_tokens": 12, "completion_tokens": 360}))
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


@pytest.fixture(scope="module")
def running(shared_instance, tmp_path_factory):
    with ExitStack() as stack:
        vendor = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Vendor))
        threading.Thread(target=vendor.serve_forever, daemon=True).start()
        stack.callback(vendor.shutdown)
        port = free_port()
        env = {
            "RATEKEEPER": shared_instance.grpc,
            "VENDOR_URL": f"http://127.0.0.1:{vendor.server_port}/v1",
            "VENDOR_KEY": "vendor-key",
            "VENDOR_MODEL": "mock",
            "USERS_BY_KEY": '{"k1": "kim"}',
        }
        command = [find_program("uvicorn"), "proxy:app", "--app-dir", EXAMPLE, "--port", port]
        proxy = stack.enter_context(child(command, tmp_path_factory.mktemp("llm") / "log", env))
        proxy.wait_until(lambda: is_listening(port))
        key = {"Authorization": "Bearer k1"}
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", headers=key, timeout=30) as http:
            http.vendor = vendor
            yield http


@pytest.fixture
def http(running, db):
    vendor = running.vendor
    vendor.prompts, vendor.was_left, vendor.may_finish = [], threading.Event(), threading.Event()
    yield running
    vendor.may_finish.set()


def ask(http, prompt, max_tokens=7800, **options):
    chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens}
    request = http.build_request("POST", "/chat/completions", json=chat, **options)
    return http.send(request, stream=True)


def used(http):
    amounts = {each["name"]: each["used"] for each in http.get("/usage").json()}
    return amounts["input"], amounts["output"], amounts["dollars"]


def settled(http):
    """Return what is used once no estimate is left. A hold ends just after its response."""
    wait_until(lambda: used(http)[1] < 7800)
    return used(http)


def test_a_whole_answer_costs_what_the_vendor_counted(http):
    http.vendor.may_finish.set()
    reply = ask(http, "hello")

    assert reply.read().count(b"word") == 360
    assert reply.text.endswith("data: [DONE]\n\n")
    assert '"output";r=32200;' in reply.headers["ratelimit"]
    assert settled(http) == (12, 360, 0.005436)


def test_a_size_that_is_not_a_number_is_rejected_and_costs_nothing(http):
    body = '{"messages": [{"role": "user", "content": "hello"}], "max_tokens": NaN}'
    reply = http.post(
        "/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )

    assert reply.status_code == 422 and "max_tokens" in reply.text
    assert used(http) == (0, 0, 0)


def test_a_client_that_leaves_pays_for_what_was_streamed(http):
    reply = ask(http, "leave")
    lines = filter(None, reply.iter_lines())
    assert all("word" in next(lines) for _ in range(360))
    assert used(http) == (38, 7800, 0.117114)
    reply.close()

    assert settled(http) == (38, 360, 0.005514)
    assert http.vendor.was_left.wait(20)


def test_parallel_calls_cannot_overspend(http):
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda _: ask(http, "hello"), range(20)))

    assert sorted(each.status_code for each in replies) == [200] * 5 + [429] * 15
    assert len(http.vendor.prompts) == 5
    assert used(http) == (5 * 38, 5 * 7800, 0.58557)
    http.vendor.may_finish.set()
    for each in replies:
        each.read()
    assert settled(http) == (5 * 12, 5 * 360, 0.02718)
    assert ask(http, "hello").read().count(b"word") == 360
    assert settled(http)[1] == 6 * 360


def test_a_vendors_error_costs_nothing(http):
    reply = ask(http, "fail")

    assert (reply.status_code, reply.read()) == (502, b'{"detail":"The vendor answered 500."}')
    assert used(http) == (0, 0, 0)


def test_a_stream_that_breaks_costs_what_came(http):
    with pytest.raises(httpx.RemoteProtocolError):
        ask(http, "break").read()

    assert settled(http) == (38, 360, 0.005514)


def test_bad_requests_reach_neither_the_budget_nor_the_vendor(http):
    replies = [ask(http, "hello", -1), ask(http, "hello", headers={"Authorization": "Bearer k2"})]

    assert [each.status_code for each in replies] == [422, 401]
    assert (used(http), http.vendor.prompts) == ((0, 0, 0), [])
