"""The image, the compose file and the manifest, as far as they run without containers."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
import yaml

from harness.gateways import gateway
from harness.manifests import pod_of, read_manifest
from harness.processes import ROOT, child, free_port, is_listening
from harness.servers import ratekeeper
from ratekeeper_server.store.embedded import find_server
from tests.application import Application
from tests.calls import passes
from tests.docs import code_blocks
from tests.standby.outages import frozen, refusing_writes, wait_for_company

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


def instructions(word):
    return re.findall(rf"^{word} (.*)", DOCKERFILE, re.M)


@pytest.fixture
def compose(program):
    command = [program("docker-compose"), "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


def test_the_images_install_steps_give_a_healthy_server(program, redis_url, tmp_path, stack):
    for line in instructions("COPY"):
        *sources, _ = line.split()
        for source in [] if line.startswith("--from") else sources:
            (tmp_path / source).parent.mkdir(exist_ok=True)
            subprocess.run(["cp", "-R", ROOT / source, tmp_path / source], check=True)
    install = (
        instructions("RUN")[-1]
        .replace("/opt", str(tmp_path / "opt"))
        .replace("uv ", f"{program('uv')} ")
    )
    subprocess.run(
        install,
        shell=True,
        check=True,
        cwd=tmp_path,
        env={**os.environ, "UV_PYTHON": sys.executable},
    )
    for copied in "lua", "client", "server":  # the last stage has only what was installed
        shutil.rmtree(tmp_path / copied)

    port = free_port()
    env = {
        # The image has no redis-server, and these rules do not start without a standby.
        "PATH": f"{tmp_path}/opt/ratekeeper/bin",
        "PORT": str(port),
        "RATEKEEPER_RULES": str(ROOT / "examples/rules/shop.yaml"),
        "RATEKEEPER_REDIS": redis_url,
        "RATEKEEPER_GRPC": "127.0.0.1:0",
        "RATEKEEPER_HTTP": f"127.0.0.1:{port}",
    }
    probe = instructions("HEALTHCHECK")[0].split("CMD ")[1]

    def is_healthy():
        return not subprocess.run(probe, shell=True, env=env, capture_output=True).returncode

    assert not is_healthy()
    stack.enter_context(child([tmp_path / "deploy/entrypoint"], tmp_path / "log", env)).wait_until(
        is_healthy
    )


def test_only_envoy_is_published_and_only_on_loopback(compose):
    published = [
        (name, port["host_ip"])
        for name, each in compose["services"].items()
        for port in each.get("ports", ())
    ]

    assert published == [("envoy", "127.0.0.1")]


def test_the_compose_files_commands_as_local_processes(compose, program, tmp_path, stack):
    program("curl")
    ports = {name: free_port() for name in compose["services"]}
    instances = []

    def localised(text, name):
        """Each host name and its port become a port on loopback, and each volume a folder."""
        text = re.sub(
            r"address: ([a-z][\w-]+), port_value: \d+",
            lambda m: f"address: 127.0.0.1, port_value: {ports[m[1]]}",
            text,
        )
        text = re.sub(r"\b(9000|10000)\b", str(ports[name]), text).replace("0.0.0.0", "127.0.0.1")
        return text.replace("redis:6379", f"127.0.0.1:{ports['redis']}")

    for name in "redis", "backend", "ratekeeper-1", "ratekeeper-2", "envoy":
        service, folder = compose["services"][name], tmp_path / name
        folder.mkdir()
        first, *words = (localised(word, name) for word in service["command"])
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                shutil.copytree(volume["source"], f"{folder}{volume['target']}")
                words = [
                    f"{folder}{word}" if word.startswith(volume["target"]) else word
                    for word in words
                ]
        for config in folder.glob("config/*.yaml"):
            config.write_text(localised(config.read_text(), name))
        if first == "ratekeeper":
            serving = ratekeeper(folder, *words[1:], grpc_port=ports[name])
            instances.append(stack.enter_context(serving))
            continue
        command = [program(first), *words]
        if name == "redis":
            command = [find_server(), *words, "--bind", "127.0.0.1", "--port", ports[name]]
        running = stack.enter_context(child(command, folder / "log"))
        running.wait_until(lambda port=ports[name]: is_listening(port))

    [session] = [
        each for each in code_blocks("README.md", "console") if "docker compose up" in each
    ]
    _, loop, expected = session.splitlines()
    loop = loop[2:].replace("10000", str(ports["envoy"]))
    printed = subprocess.check_output(loop, shell=True, text=True)
    assert printed.split() == expected.split() == ["200"] * 5 + ["429"] * 2

    # Without Redis, each of the two instances grants a new address two of the five.
    wait_for_company(*instances)
    with frozen(f"redis://127.0.0.1:{ports['redis']}"):
        loop = loop.replace("curl", "curl --interface 127.0.0.2")
        printed = subprocess.check_output(f"{loop}; {loop}", shell=True, text=True)
    assert sorted(printed.split()) == ["200"] * 4 + ["429"] * 10


def kubernetes_envoy():
    config_map, _, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes-envoy.yaml").read_text())
    return config_map["data"]["envoy.yaml"]


def safeguards(text):
    """The settings of an Envoy configuration that keep limits shut in floods and outages."""
    resources = yaml.safe_load(text)["static_resources"]
    manager = resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"]
    bound, limit, *_ = (each["typed_config"] for each in manager["http_filters"])
    [cluster] = [each for each in resources["clusters"] if each["name"] == "ratekeeper"]
    of_limit = "timeout", "rate_limit_service", "rate_limited_as_resource_exhausted"
    of_cluster = "connect_timeout", "circuit_breakers", "health_checks", "common_lb_config"
    return [
        manager["http2_protocol_options"],
        bound,
        *(limit[name] for name in of_limit),
        *(cluster[name] for name in (*of_cluster, "typed_extension_protocol_options")),
    ]


def test_every_envoy_configuration_has_the_same_safeguards():
    expected = safeguards((ROOT / "examples/envoy/envoy.yaml").read_text())

    for path in "examples/envoy/envoy-descriptors.yaml", "deploy/compose/envoy.yaml":
        assert safeguards((ROOT / path).read_text()) == expected
    assert safeguards(kubernetes_envoy()) == expected


def reporting(text):
    """The settings of an Envoy configuration that report a response and hide its costs."""
    [listener] = yaml.safe_load(text)["static_resources"]["listeners"]
    *_, limit, notes, _ = listener["filter_chains"][0]["filters"][0]["typed_config"]["http_filters"]
    return limit["typed_config"]["rate_limits"][-1], notes


def test_the_deployed_envoys_report_as_the_example_does():
    expected = reporting((ROOT / "examples/envoy/envoy.yaml").read_text())

    assert reporting((ROOT / "deploy/compose/envoy.yaml").read_text()) == expected
    assert reporting(kubernetes_envoy()) == expected


def test_the_manifests_envoy_limits_logins_and_counts_preflights_by_address(
    serve, program, tmp_path, stack
):
    config = re.sub(
        r"address: (app|ratekeeper|0\.0\.0\.0),", "address: 127.0.0.1,", kubernetes_envoy()
    )
    app = stack.enter_context(closing(Application()))
    ports = {9000: app.server_port, 8081: serve(ROOT / "examples/rules/shop.yaml").grpc_port}
    url = stack.enter_context(gateway(program("envoy"), tmp_path, ports, lambda _: config))

    def preflight(address):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address)) as http:
            return http.options(f"{url}/api/items").headers["ratelimit"].split(";")[1]

    assert [httpx.get(f"{url}/login").status_code for _ in range(7)] == [200] * 5 + [429] * 2
    assert [preflight(f"127.0.0.{n}") for n in range(2, 6)] == ["r=19"] * 4


def test_the_manifests_rules_and_probes_hold_while_redis_is_away(serve, redis_url):
    objects = read_manifest("kubernetes.yaml")
    [container] = pod_of(objects["Deployment", "ratekeeper"])["containers"]
    service = serve(objects["ConfigMap", "ratekeeper-rules"]["data"]["shop.yaml"])

    def check_limit_and_probes(address):
        login = f"path=/login client_ip={address}"
        assert sum(passes(service, login, domain="shop") for _ in range(7)) == 5
        for probe in "startupProbe", "readinessProbe", "livenessProbe":
            assert httpx.get(service.http + container[probe]["httpGet"]["path"]).status_code == 200

    check_limit_and_probes("192.0.2.1")
    with refusing_writes(redis_url):
        check_limit_and_probes("192.0.2.2")
