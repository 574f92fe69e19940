"""Starts `ratekeeper` by a fork of a process that has imported it already.

The tests start hundreds of instances, and most of an instance's CPU time would go on its imports.
From `main()` to its exit, a forked instance runs the same code as any other.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe


class ForkServer:
    """The tests' handle on the process that forks."""

    def __init__(self):
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)

    def start(self, command, log_file, env):
        command = [str(word) for word in command]
        log_file.write_text("")
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        ours.send((command, log_file, {**os.environ, **(env or {})}))
        return Forked(command, ours)

    def close(self):
        self._socket.close()
        self._process.wait()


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
    """Return only in a new instance, with its command, log file and environment."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the monitors.
    while handles := socket.recv_fds(requests, 1, 1)[1]:
        with Connection(handles[0]) as test:
            if not os.fork():
                requests.close()
                return _fork_and_monitor(test)
    sys.exit()


def _fork_and_monitor(test):
    """The parent stays to tell the test of the instance's pid, and later of its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request = test.recv()
    if not (pid := os.fork()):
        return request
    try:
        test.send(pid)
        test.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _main():
    import ratekeeper_server.app.serve
    import ratekeeper_server.cli

    gc.freeze()  # A scan in an instance would copy all the memory that it shares.
    sys.argv, log_file, environment = _fork_on_request()
    with open(os.devnull) as nothing, open(log_file, "w") as log:
        for number, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), number)
    os.chdir(log_file.parent)
    os.environ.clear()
    os.environ.update(environment)
    ratekeeper_server.main()


if __name__ == "__main__":
    _main()
