"""The compose file, with the README's loop, and while its parts stop."""

import secrets
import subprocess
from contextlib import suppress

import httpx
import pytest

from harness.processes import ROOT, wait_until
from tests.docs import code_blocks

INSTANCES = "ratekeeper-1", "ratekeeper-2"
SITE = "http://127.0.0.1:10000"


@pytest.fixture
def compose(engine, image, program, stack):
    """Brings the project up afresh, and runs further commands on it."""
    project = f"ratekeeper-test-{secrets.token_hex(4)}"

    def compose(*words):
        command = [program("docker-compose"), "--project-name", project, *words]
        return subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)

    for name in INSTANCES:  # Compose looks for the images that it would build under these names.
        engine.images.get(image).tag(f"{project}-{name}")
        stack.callback(engine.images.remove, f"{project}-{name}")
    stack.callback(compose, "down", "--volumes", "--timeout", "1")
    compose("up", "--wait", "--no-build")
    wait_until(is_serving)
    return compose


def is_serving():
    with suppress(httpx.TransportError):
        return httpx.get(SITE).is_success


def logins(count):
    return [httpx.get(f"{SITE}/login").status_code for _ in range(count)]


def test_the_readmes_loop(compose):
    [session] = [each for each in code_blocks("README.md", "console") if "compose up" in each]
    _, loop, expected = session.splitlines()

    assert subprocess.check_output(loop[2:], shell=True, text=True).split() == expected.split()


def test_the_limit_holds_when_an_instance_stops(compose):
    assert logins(3) == [200] * 3
    compose("stop", INSTANCES[0])

    assert logins(12) == [200] * 2 + [429] * 10


def test_counts_survive_a_restart_of_redis(compose):
    def is_back(instance):
        with suppress(subprocess.CalledProcessError):
            return compose("exec", "-T", instance, "ratekeeper", "inspect", "shop", "client_ip=::1")

    assert logins(3) == [200] * 3
    compose("restart", "redis")
    wait_until(lambda: all(map(is_back, INSTANCES)))

    assert logins(6) == [200] * 2 + [429] * 4
