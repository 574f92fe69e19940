"""Runs the real `ratekeeper` command."""

import json
import subprocess

from harness.servers import RATEKEEPER


def run(*arguments, stdin=b"", code=0):
    """Its standard output and standard error."""
    done = subprocess.run([RATEKEEPER, *arguments], input=stdin, capture_output=True)
    assert done.returncode == code, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def run_json(*arguments, **details):
    return json.loads(run(*arguments, "--json", **details)[0])
