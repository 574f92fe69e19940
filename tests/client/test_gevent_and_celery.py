"""The client in processes that patch the standard library, or that fork after using it."""

import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from celery import Celery

from harness.processes import ROOT, child, find_program, free_port, is_listening

RULES = "domain: test\nlimits: [{name: all, rate: 9/d}]"
SOUND = {"renewed": True, "released": True, "settled": 2, "paused": "banned", "vendor": 200}
APP = "tests.client.apps.gevent_app"


@pytest.fixture
def env(service, vendor, tmp_path):
    paths = {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    return {"LIMITER": service.grpc, "VENDOR": vendor.url, **paths}


def standalone(folder, env):
    command = [sys.executable, "-m", "gevent.monkey", "--module", APP]
    return json.loads(subprocess.check_output(command, env=env, cwd=folder, timeout=60))


def under_gunicorn(folder, env):
    """With `--preload`, the client is imported before the worker patches anything."""
    port = free_port()
    options = ["--bind", f"127.0.0.1:{port}", "--worker-class", "gevent", "--preload"]
    with child(
        [find_program("gunicorn"), f"{APP}:app", *options], folder / f"{port}.log", env
    ) as it:
        it.wait_until(lambda: is_listening(port))
        return httpx.get(f"http://127.0.0.1:{port}", timeout=60).json()


@pytest.mark.parametrize("run", [standalone, under_gunicorn])
def test_every_call_works_under_gevent(run, env, tmp_path):
    with ThreadPoolExecutor() as threads:
        plain, with_init = threads.map(
            lambda each: run(tmp_path, {**env, "INIT_GEVENT": each}), ["", "1"]
        )

    assert plain["calls"] == with_init["calls"] == [SOUND] * 5
    assert plain["in check"] == 0 < with_init["in check"]
    assert plain["in probe"] and with_init["in probe"]


def test_every_call_works_in_celerys_prefork_pool(env, vendor, redis_url, tmp_path, stack):
    broker = f"{redis_url}/1"
    command = [find_program("celery"), "--app", "tests.client.apps.celery_app", "worker"]
    command += ["--pool", "prefork", "--concurrency", 2, "--max-tasks-per-child", 1]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    stack.enter_context(child(command, tmp_path / "celery.log", {**env, "BROKER": broker}))
    app = stack.enter_context(Celery(broker=broker, backend=broker, set_as_current=False))
    tasks = [app.send_task("work", [hold_for]) for hold_for in (1.2, 0, 0, 0)]
    results = [each.get(timeout=60) for each in tasks]

    assert [seen for _, seen in results] == [SOUND] * 4
    assert len({pid for pid, _ in results}) == 4 and vendor.statuses == [200] * 5


def test_a_fork_waits_for_a_probe_of_a_silent_service(service):
    program = f"""
        import os, socket
        from harness.processes import wait_until
        from ratekeeper import Client, _forks

        limiter = Client({service.grpc!r}, domain="test", timeout=10)
        limiter.check({{}})
        silent = socket.create_server(("127.0.0.1", 0))
        unanswered = Client(f"127.0.0.1:{{silent.getsockname()[1]}}", domain="test")
        unanswered.check({{}})
        wait_until(lambda: _forks._probes)
        if os.fork() == 0:
            os._exit(limiter.check({{}}).remaining)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)

    assert ended.stdout == "7\n" and "skipping fork() handlers" not in ended.stderr
