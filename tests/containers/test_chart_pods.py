"""The chart's pods, each as a container with its rendered command, variables, user and mounts."""

import ssl

import httpx
import trustme

from harness.manifests import pod_of, read_manifest, render
from tests.containers.running import tls_secret


def start_pod(containers, objects, secrets, name, image=None):
    """Do for a Deployment's pod what the kubelet would, and wait for its HTTP probes."""
    pod = pod_of(objects["Deployment", name])
    [container] = pod["containers"]
    variables = {}
    for source in container.get("envFrom", ()):
        variables |= secrets[source["secretRef"]["name"]]
    variables |= {each["name"]: each["value"] for each in container.get("env", ())}
    volumes = {
        each["name"]: objects["ConfigMap", each["configMap"]["name"]]["data"]
        if "configMap" in each
        else secrets[each["secret"]["secretName"]]
        for each in pod.get("volumes", ())
    }
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    running = containers.run(
        name,
        image or container["image"],
        entrypoint=container["command"],
        environment=variables,
        user="{runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
        mem_limit=container["resources"]["limits"]["memory"].replace("Mi", "m"),
        ports=ports.values(),
        files={
            each["mountPath"]: volumes[each["name"]] for each in container.get("volumeMounts", ())
        },
    )
    for name in "startupProbe", "readinessProbe", "livenessProbe":
        if probe := container.get(name, {}).get("httpGet"):
            running.wait_for(probe["path"], ports[probe["port"]], probe["scheme"].lower())
    return running


def log_in(url, headers=None, **options):
    """Ask seven times about a login, and return the statuses that the shared Redis has decided."""
    headers = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Uri": "/login", **(headers or {})}
    replies = [httpx.get(f"{url}/check/shop", headers=headers, **options) for _ in range(7)]
    return [each.status_code for each in replies if "Ratekeeper-Degraded" not in each.headers]


def test_the_plain_manifest_with_an_outside_redis(containers, image):
    containers.redis("outside")
    secrets = {"ratekeeper": {"RATEKEEPER_REDIS": "redis://outside:6379"}}
    service = start_pod(containers, read_manifest("kubernetes.yaml"), secrets, "ratekeeper", image)

    assert log_in(f"http://{service.address(8080)}") == [200] * 5 + [429] * 2
    assert service.container.exec_run(["sleep", "0"]).exit_code == 0  # The preStop hook needs it.
    assert service.container.exec_run(["ratekeeper", "doctor"]).exit_code == 0
    assert service.stop() == 0


def test_the_trial_redis_with_tls_a_token_and_two_workers(containers, image, program):
    values = {
        "image": image,
        "rules": read_manifest("kubernetes.yaml")["ConfigMap", "ratekeeper-rules"]["data"],
        "redis": {"trial": {"enabled": True}},
        "existingSecret": "token",
        "tlsSecret": "certificate",
        "workers": 2,
    }
    objects, authority = render(program("helm"), values), trustme.CA()
    secrets = {
        "token": {"RATEKEEPER_TOKEN": "open-sesame"},
        "certificate": tls_secret(authority, "127.0.0.1"),
    }
    start_pod(containers, objects, secrets, "ratekeeper-redis")
    service = start_pod(containers, objects, secrets, "ratekeeper")
    authority.configure_trust(trust := ssl.create_default_context())
    url = f"https://{service.address(8080)}"

    assert log_in(url, verify=trust) == [401] * 7
    assert log_in(url, {"Ratekeeper-Token": "open-sesame"}, verify=trust) == [200] * 5 + [429] * 2
    assert service.stop() == 0
