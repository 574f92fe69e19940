"""Runs the real `ratekeeper` command."""

import json
import subprocess

from harness.servers import RATEKEEPER
from tests import fork_server


def run(*arguments, stdin=b"", code=0):
    """Its standard output and standard error."""
    command = [RATEKEEPER, *arguments]
    if stdin:
        done = subprocess.run(command, input=stdin, capture_output=True)
    else:
        done = fork_server.run(command)
    assert done.returncode == code, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def run_json(*arguments, **details):
    return json.loads(run(*arguments, "--json", **details)[0])
