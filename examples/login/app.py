"""A stand-in for your application. It knows nothing of Ratekeeper, and only answers truthfully."""

import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

PASSWORDS = {"kim": "sesame", "lee": "swordfish"}


class Handler(BaseHTTPRequestHandler):
    """Serves a home page, and a login for each user."""

    def do_GET(self) -> None:
        self._answer(200 if self.path == "/" else 404)

    def do_POST(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if login := re.fullmatch("/users/([^/]+)/login", self.path):
            is_right = form.get("password") == [PASSWORDS.get(login[1].lower())]
            self._answer(200 if is_right else 401)
        else:
            self._answer(404)

    def _answer(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
