"""Does what a page of the manual says, as its reader would, but on free ports."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from harness.gateways import with_ports
from harness.processes import ROOT, child, free_port, is_listening

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.S | re.M)
FILE_NAME = re.compile(r"# (\S+\.\w+)\n")
# A command that matches one of these runs until it is stopped, and listens on that port.
SERVERS = {"ratekeeper serve ": 8080, "python ": 9000, "uvicorn ": 8000, "(envoy|nginx) -": 10000}
VARYING = [
    r"\d\d:\d\d:\d\d",  # a time of day
    r"(?<= )\d+[dhms]( \d+[hms])?\b",  # a duration
    r"(?<=;[tw]=)\d+(?=;a=|$)|(?<=retry-after: )\d+",  # a header's seconds
    r"#[0-9a-f]{8}",  # a mask, whose key is random
]


class Reader:
    """Works through one page, in a folder that has copies of examples/ and deploy/."""

    def __init__(self, text, folder, stack, programs=()):
        for name in "examples", "deploy":
            shutil.copytree(ROOT / name, folder / name)
        self.ports = {each: free_port() for each in (6070, 8000, 8080, 8081, 9000, 10000)}
        self._unread, self._folder, self._stack = text, folder, stack
        self._definitions = []
        paths = [Path(each).parent for each in (sys.executable, *programs)]
        self._env = {
            "PATH": os.pathsep.join([*map(str, paths), *os.get_exec_path()]),
            "RATEKEEPER_ADMIN": f"127.0.0.1:{self.ports[6070]}",
            "RATEKEEPER_HTTP": f"127.0.0.1:{self.ports[8080]}",
            "RATEKEEPER_GRPC": f"127.0.0.1:{self.ports[8081]}",
            "RATEKEEPER": f"127.0.0.1:{self.ports[8081]}",
            "no_proxy": "*",
        }

    def skip(self, until):
        """Passes over the page up to that text, and returns what it passed."""
        position = self._unread.index(until) if until else len(self._unread)
        passed, self._unread = self._unread[:position], self._unread[position:]
        return passed

    def follow(self, until=None):
        """Saves the files and runs the commands that the page shows up to that text, or its end."""
        blocks = BLOCK.findall(with_ports(self.skip(until), self.ports))
        assert blocks
        for language, block in blocks:
            if language == "console":
                self._compare(block.replace("\\\n", ""))
            elif language == "sh":
                for command in block.replace("\\\n", "").splitlines():
                    self._enter(command)
            elif name := FILE_NAME.match(block):
                self.save(name[1], block)

    def save(self, name, text):
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # On a busy machine the client's own timeout would let requests through unchecked.
        path.write_text(re.sub(r"( = Client\(.*)\)", r"\1, timeout=10)", text))

    def read(self, name):
        return (self._folder / name).read_text()

    def run(self, command):
        """Returns what the command printed, with the page's functions and variables defined."""
        done = subprocess.run(
            ["bash", "-c", "\n".join([*self._definitions, command])],
            cwd=self._folder,
            env=os.environ | self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, (command, done.stdout)
        return done.stdout

    def start(self, command, port):
        if port == 10000:
            for config in *self._folder.rglob("envoy.yaml"), *self._folder.rglob("*.conf"):
                config.write_text(with_ports(config.read_text(), self.ports))
        is_envoy = command.startswith("envoy")
        if is_envoy:  # Several Envoys on one machine need this.
            command += " --disable-hot-restart --concurrency 1"
        script = "\n".join([*self._definitions, f"exec env {command}"])
        log = self._folder / f"{port}.log"
        server = self._stack.enter_context(child(["bash", "-c", script], log, self._env))
        server.wait_until(lambda: is_listening(self.ports[port]))
        if is_envoy:
            server.wait_until(lambda: "starting workers" in server.log)
        if port == 8080:
            server.wait_until(lambda: self.http(port).get("/healthcheck").is_success)

    def http(self, port):
        """Returns a client for the server that the page has on that port."""
        url = f"http://127.0.0.1:{self.ports[port]}"
        return self._stack.enter_context(httpx.Client(base_url=url, timeout=30))

    def _enter(self, command):
        for pattern, port in SERVERS.items():
            if re.search(pattern, command):
                return self.start(command, port)
        self.run(command)

    def _compare(self, session):
        """Runs the lines that start with `$`, which must print the others. `...` is any lines."""
        lines = session.splitlines()
        commands = [line[2:] for line in lines if line.startswith("$ ")]
        printed = self.run("\n".join(commands))
        self._definitions += [each for each in commands if re.match(r"export |\w+\(\)", each)]

        shown = [line for line in lines if not line.startswith("$ ")]
        pattern = "".join(
            r"(.*\n)+" if line == "..." else re.escape(_steady(line)) for line in shown
        )
        assert re.fullmatch(pattern, "".join(map(_steady, printed.splitlines()))), printed


def _steady(line):
    """Returns the line without what varies between runs, which includes a table's widths."""
    return re.sub("--+", "--", " ".join(re.sub("|".join(VARYING), "*", line).split())) + "\n"
