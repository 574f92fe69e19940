"""Which program the image runs, for each way of starting it."""

import subprocess

import pytest

from harness.processes import ROOT

PEER = {"RUNTIME_ROOT": "/data", "REDIS_URL": "redis:6379"}


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        ([], PEER, "serve|--envoy-env|"),
        ([], {}, "serve|--envoy-env|"),
        (["--workers", "2"], PEER, "serve|--envoy-env|--workers|2|"),
        (["ratelimit"], PEER, "serve|--envoy-env|"),
        ([], {"RATEKEEPER_RULES": "/rules"}, "serve|"),
        ([], {"RATEKEEPER_RULES": "/rules", **PEER}, "serve|"),
        ([], {"RATEKEEPER_REDIS": "embedded"}, "serve|"),
        (["--workers", "2"], {"RATEKEEPER_RULES": "/rules"}, "serve|--workers|2|"),
        (["ratekeeper", "validate", "my rules"], PEER, "validate|my rules|"),
    ],
)
def test_the_arguments_that_ratekeeper_gets(write, tmp_path, command, variables, expected):
    write("#!/bin/sh\nprintf '%s|' \"$@\"", "ratekeeper").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{ROOT / 'deploy'}", **variables}

    assert subprocess.check_output(["entrypoint", *command], env=env, text=True) == expected
