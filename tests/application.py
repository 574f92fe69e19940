"""A small application for gateways to stand in front of."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Application(ThreadingHTTPServer):
    """Answers 200, or as a request's `X-Answer-Status` and other `X-Answer-` headers say.

    A request whose query is `slow` waits until `proceed` is set.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proceed = threading.Event()
        self.waiting = []
        self.served = 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # some tests hang up on purpose

    def close(self):
        self.proceed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.served += 1
        if self.path.endswith("?slow"):
            self.server.waiting.append(self.path)
            self.server.proceed.wait(30)
        self.send_response(int(self.headers.get("x-answer-status", 200)))
        self.send_header("Content-Length", "0")
        for name, value in self.headers.items():
            if name.lower().startswith("x-answer-"):
                self.send_header(name[len("x-answer-") :], value)
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass
