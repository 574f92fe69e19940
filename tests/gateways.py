"""Runs the configurations in examples/ in the real gateways, in front of a small application."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.processes import ROOT, child, free_port, is_listening


class Application(ThreadingHTTPServer):
    """Answers 200. A request whose query is `slow` waits until `proceed` is set."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proceed = threading.Event()
        self.waiting = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # some tests hang up on purpose

    def close(self):
        self.proceed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith("?slow"):
            self.server.waiting.append(self.path)
            self.server.proceed.wait(30)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        if "x-answer-cost" in self.headers:
            self.send_header("x-cost", self.headers["x-answer-cost"])
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


def with_ports(example, ports):
    """An example's text, with its port numbers replaced."""
    text = (ROOT / "examples" / example).read_text()
    return re.sub(r"\b\d{4,5}\b", lambda found: str(ports.get(int(found[0]), found[0])), text)


@contextmanager
def envoy(binary, folder, example, ports, change=lambda text: text):
    """Gives Envoy's URL."""
    port = free_port()
    config = folder / f"envoy-{port}.yaml"
    config.write_text(change(with_ports(example, {10000: port, **ports})))
    command = [binary, "-c", config, "--concurrency", "1", "--disable-hot-restart"]
    with child(command, config.with_suffix(".log")) as running:
        running.wait_until(lambda: "starting workers" in running.log and is_listening(port))
        yield f"http://127.0.0.1:{port}"
