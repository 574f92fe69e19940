"""A stand-in for an OpenAI-style chat API, so that the proxy can be tried without an account."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORDS = ["Hello", " there", "!"]


class Handler(BaseHTTPRequestHandler):
    """Streams the same answer to every prompt, and then its count of the tokens."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for word in WORDS:
            self._send(json.dumps({"choices": [{"delta": {"content": word}}]}))
        self._send(json.dumps({"usage": {"prompt_tokens": 8, "completion_tokens": len(WORDS)}}))
        self._send("[DONE]")

    def _send(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
