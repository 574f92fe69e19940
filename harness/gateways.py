"""Runs the files in examples/ in the real gateways."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx

from harness.processes import ROOT, child, free_port, is_listening

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
worker_rlimit_nofile 16384;
events { worker_connections 16000; }
http {
  access_log access.log;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  include ratekeeper.conf;
}
"""
_ARGUMENTS = {
    "envoy": "-c {config} --concurrency 1 --disable-hot-restart",
    "nginx": "-p {folder} -c nginx.conf -e stderr",
    "haproxy": "-db -f haproxy.cfg",
    "caddy": "run --config Caddyfile",
    "traefik": "--entrypoints.web.address=127.0.0.1:{port} --providers.file.directory=."
    " --global.checknewversion=false --global.sendanonymoususage=false --log.level=DEBUG",
}
_READY = {"envoy": "starting workers"}
# Traefik listens before its routes are in force. This one comes into force with the example's,
# and answers 418 without asking Ratekeeper, so waiting for it spends nobody's limit.
_TRAEFIK_PROBE = """
http:
  routers:
    probe: {rule: "Path(`/probe`)", priority: 1000, service: noop@internal}
"""


def with_second_instance(text: str) -> str:
    """Turn on an example's lines for a second instance: HTTP on 8090, gRPC 8091, SPOE 8092."""
    return text.replace("# For a second instance: ", "")


def with_ports(text: str, ports: Mapping[int, int]) -> str:
    """Replace the ports that an example names."""
    return re.sub(r"\b\d{4,5}\b", lambda n: str(ports.get(int(n[0]), n[0])), text)


@contextmanager
def gateway(
    binary: str,
    folder: Path,
    ports: Mapping[int, int],
    change: Callable[[str], str] = lambda text: text,
    config: str = "envoy.yaml",
    examples: Path = ROOT / "examples",
) -> Iterator[str]:
    """Gives its URL. `ports` replaces the example's own, and `change` edits each of its files."""
    name, port = Path(binary).name, free_port()
    ports = {10000: port, **ports}
    folder = folder / f"{name}-{port}"
    folder.mkdir()
    (folder / "nginx.conf").write_text(_NGINX)
    if name == "traefik":
        (folder / "probe.yaml").write_text(_TRAEFIK_PROBE)
    for path in (examples / name).iterdir():
        (folder / path.name).write_text(with_ports(change(path.read_text()), ports))
    arguments = _ARGUMENTS[name].format(config=config, folder=folder, port=port).split()
    home = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(folder))
    with child([binary, *arguments], folder / "output.log", home) as running:
        running.wait_until(lambda: _READY.get(name, "") in running.log and is_listening(port))
        url = f"http://127.0.0.1:{port}"
        if name == "traefik":
            running.wait_until(lambda: httpx.get(f"{url}/probe").status_code == 418)
        yield url
