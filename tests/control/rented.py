"""A proxy that makes a real Redis as secretive as a rented one."""

import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

import hiredis


class _Connection(BaseRequestHandler):
    def handle(self):
        reader = hiredis.Reader()
        with suppress(OSError), socket.create_connection(self.server.target) as far:
            threading.Thread(target=self._pass_back, args=[far], daemon=True).start()
            while data := self.request.recv(65536):
                reader.feed(data)
                while command := reader.gets():
                    far.sendall(hiredis.pack_command(self._changed(command)))
            far.shutdown(socket.SHUT_RDWR)

    def _pass_back(self, far):
        with suppress(OSError):
            while data := far.recv(65536):
                self.request.sendall(data)

    def _changed(self, command):
        """Redis itself gives each made-up answer, which keeps the answers in order."""
        name, error = command[0].upper(), None
        if name == b"INFO":
            return "ECHO", self.server.info
        if name in (b"CONFIG", b"TIME"):
            error = "ERR unknown command"
        elif name in (b"EVAL", b"EVALSHA") and command[2] == b"0":
            error = "ERR Lua scripts without any input keys are not supported"
        elif name == b"EVALSHA":
            error = self.server.script_error
        return ("EVAL", "return {err=ARGV[1]}", 0, error) if error else tuple(command)


@contextmanager
def rented(url):
    """Give the proxy, whose `info` and `script_error` may be changed."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Connection) as server:
        server.daemon_threads = True
        server.target = urlsplit(url).hostname, urlsplit(url).port
        server.url = f"redis://127.0.0.1:{server.server_address[1]}"
        server.info, server.script_error = "# Server\r\nuptime_in_days:1\r\n", None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
