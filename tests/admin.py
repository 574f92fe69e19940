"""Runs the `ratekeeper` command against an instance."""

import json
import subprocess

from harness.servers import RATEKEEPER


def run(service, words, *more, **options):
    command = [RATEKEEPER, *words.split(), *more, *(["--admin", service.admin] if service else [])]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def result(service, words, *more, **options):
    done = run(service, words, *more, "--json", **options)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)
