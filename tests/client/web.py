"""Runs the applications in apps/ under real servers."""

from contextlib import contextmanager

import httpx

from harness.processes import ROOT, child, find_program, free_port, is_listening


@contextmanager
def web_server(folder, server, app, limiter, **env):
    """Gives an HTTP client for it."""
    port = free_port()
    options = {
        "uvicorn": ["--port", port, "--no-proxy-headers"],
        "gunicorn": ["--bind", f"127.0.0.1:{port}", "--preload", "--workers", 2, "--threads", 4],
    }[server]
    env = {"LIMITER": limiter, "PYTHONPATH": str(ROOT), "HOME": str(folder), **env}
    command = [find_program(server), f"tests.client.apps.{app}", *options]
    with child(command, folder / f"{server}-{port}.log", env) as running:
        running.wait_until(lambda: is_listening(port))
        no_reuse = httpx.Limits(max_keepalive_connections=0)  # so that every worker gets some
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, limits=no_reuse) as http:
            yield http
