"""Runs the `ratekeeper` command against an instance."""

import json
import subprocess

from harness.servers import RATEKEEPER
from tests import fork_server


def run(service, words, *more, check=False, **options):
    command = [RATEKEEPER, *words.split(), *more, *(["--admin", service.admin] if service else [])]
    if options:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    else:
        done = fork_server.run(command, timeout=60)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert not (check and done.returncode), done.stderr
    return done


def result(service, words, *more, **options):
    done = run(service, words, *more, "--json", **options)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)
