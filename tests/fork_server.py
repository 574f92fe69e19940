"""Starts `ratekeeper` by a fork of a process that has imported it already.

The tests start it a thousand times, and most of that CPU time would go on its imports.
From `main()` to its exit, a forked process runs the same code as the installed command.
"""

import atexit
import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import cycle
from multiprocessing.connection import Connection, Pipe
from tempfile import TemporaryFile

from harness.processes import ROOT, child, supervised

_PRELOADED = "ratekeeper_server.cli", "ratekeeper_server.app.serve", "http.client", "tabulate"


def launch(command, log_file, env):
    """Stands in for the harness's `child`."""
    if env and "PYTHONPATH" in env:  # It changes what is imported.
        return child(command, log_file, env)
    with log_file.open("w") as log:
        return supervised(_start(command, log, log, log_file.parent, env), log_file)


def run(command, timeout=None):
    """Stands in for `subprocess.run`, with no input and with both outputs captured."""
    with TemporaryFile() as output, TemporaryFile() as errors:
        process = _start(command, output, errors, os.getcwd(), None)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(command, code, output.read(), errors.read())


def _start(command, output, errors, folder, env):
    ours, theirs = Pipe()
    with theirs:
        socket.send_fds(next(_servers()), [b"."], [e.fileno() for e in (theirs, output, errors)])
    words = [os.fsdecode(each) if isinstance(each, bytes) else str(each) for each in command]
    ours.send((words, folder, {**os.environ, **(env or {})}))
    return Forked(command, ours)


@cache
def _servers():
    """Two take turns, so that instances differ in Python's hash seed as real ones do."""
    return cycle([_start_server(), _start_server()])


def _start_server():
    ours, theirs = socket.socketpair()
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with theirs:
        server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=env)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


class Forked:
    """What the tests use of Popen, for a process that is not their own child."""

    def __init__(self, args, monitor):
        self.args, self._monitor = args, monitor
        self.pid, self.returncode = monitor.recv(), None

    def poll(self, timeout=0):
        if self.returncode is None and self._monitor.poll(timeout):
            with self._monitor:
                self.returncode = self._monitor.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _fork_on_request():
    """Return only in a new process, with its command, folder and environment."""
    requests = socket.socket(fileno=os.dup(0))
    while handles := socket.recv_fds(requests, 1, 3)[1]:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:  # This reaps the monitors that have ended.
                pass
        if not os.fork():
            requests.close()
            return _fork_and_monitor(*handles)
        for each in handles:
            os.close(each)
    sys.exit()


def _fork_and_monitor(channel, output, errors):
    """The parent stays to tell the test of the process's pid, and later of its exit code."""
    for number, handle in enumerate([os.open(os.devnull, os.O_RDONLY), output, errors]):
        os.dup2(handle, number)
        os.close(handle)
    with Connection(channel) as test:
        request = test.recv()
        if not (pid := os.fork()):
            return request
        try:
            test.send(pid)
            test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def _main():
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # A scan after the fork would copy all the memory that is shared.
    sys.argv, folder, environment = _fork_on_request()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    import_module("ratekeeper_server").main()


if __name__ == "__main__":
    _main()
