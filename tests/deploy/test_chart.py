"""The Helm chart and the plain manifests, as far as they can be judged without a cluster."""

import os
import re
import subprocess

import kubernetes_validate
import pytest
import yaml

from harness.manifests import (
    CHART,
    ChartRefused,
    objects_in,
    pod_of,
    read_manifest,
    render,
    withdrawal_seconds,
)
from harness.processes import ROOT
from ratekeeper_server.app.service import GRACE_SECONDS
from ratekeeper_server.rules.loader import load
from tests.docs import code_blocks

LEAST = {"image": "ratekeeper:1", "existingConfigMap": "mine", "redis": {"url": "redis://r:6379"}}
GATEWAYS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateways"}}}
TOKEN = {"credentials": {"name": "secrets", "key": "RATEKEEPER_TOKEN"}}
MOST = {
    "image": "example.com/ratekeeper@sha256:" + "0" * 64,
    "imagePullSecrets": [{"name": "registry"}],
    "rules": {"a.yaml": "domain: a\nlimits: [{name: n, rate: 1/s, body: '{{ kept }}'}]\n"},
    "existingSecret": "secrets",
    "redis": {"trial": {"enabled": True}},
    "tlsSecret": "certificate",
    "env": {"RATEKEEPER_MAX_DELAY": "2"},
    "extraVolumes": [{"name": "ca", "secret": {"secretName": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/ca"}],
    "workers": 2,
    "withdrawalSeconds": 100,
    "service": {"headless": False},
    "podDisruptionBudget": {"maxUnavailable": "25%"},
    "networkPolicy": {"from": [GATEWAYS]},
    "serviceMonitor": {"enabled": True, "labels": {"a": "b"}, "endpoint": {"authorization": TOKEN}},
    "podAnnotations": {"a": "b"},
    "podLabels": {"app": "other", "team": "edge"},
    "nodeSelector": {"pool": "edge"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "priorityClassName": "high",
}


@pytest.fixture(scope="module")
def helm(program):
    return program("helm")


@pytest.fixture(scope="module")
def most(helm):
    return render(helm, MOST)


@pytest.fixture(scope="module")
def every_object(most):
    plain = read_manifest("kubernetes.yaml") | read_manifest("kubernetes-envoy.yaml")
    return [*most.values(), *plain.values()]


@pytest.mark.parametrize("values", [LEAST, MOST], ids=["least", "most"])
def test_helm_lint_finds_nothing(helm, write, values):
    command = [helm, "lint", "--strict", CHART, "--values", write(yaml.dump(values))]
    done = subprocess.run(command, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout


def test_the_plain_manifest_is_up_to_date(helm):
    rendered = subprocess.check_output(ROOT / "deploy/render", env={**os.environ, "HELM": helm})

    assert read_manifest("kubernetes.yaml") == objects_in(rendered), "run `make generated`"


@pytest.mark.parametrize("version", ["1.25", "1.37"])
def test_objects_fit_the_schemas_of_kubernetes(every_object, version):
    for each in every_object:
        if each["kind"] != "ServiceMonitor":  # Its schema comes with the Prometheus Operator.
            assert kubernetes_validate.validate(each, version, strict=True) == version


def test_every_pod_meets_the_restricted_level(every_object):
    pods = [pod_of(each) for each in every_object if each["kind"] == "Deployment"]

    assert len(pods) == 4
    for pod in pods:
        [container] = pod["containers"]
        settings = pod.get("securityContext", {}) | container["securityContext"]
        assert settings.pop("runAsUser") > 0 and settings.pop("runAsGroup", 1) > 0
        assert settings == {
            "runAsNonRoot": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }
        assert not {"hostNetwork", "hostPID", "hostIPC", "initContainers"} & set(pod)
        assert not any("hostPort" in port for port in container["ports"])
        assert all(set(each) <= {"name", "configMap", "secret"} for each in pod.get("volumes", ()))


def test_a_withdrawn_pod_outlasts_dns_and_then_has_time_to_drain(most):
    usual = pod_of(read_manifest("kubernetes.yaml")["Deployment", "ratekeeper"])
    dns_cache, envoys_refresh, health_check = 30, 5, 1

    assert withdrawal_seconds(usual) > dns_cache + envoys_refresh + health_check
    for pod in usual, pod_of(most["Deployment", "ratekeeper"]):
        # The service waits in turn for open calls, for the standby's counts and for releases.
        assert pod["terminationGracePeriodSeconds"] > withdrawal_seconds(pod) + 3 * GRACE_SECONDS


def test_each_selector_finds_only_its_own_pods(helm):
    objects = render(helm, MOST, release="r" * 53)
    labels = {
        name: each["spec"]["template"]["metadata"]["labels"]
        for (kind, name), each in objects.items()
        if kind == "Deployment"
    }

    assert len(labels) == 2 and max(map(len, labels)) <= 63
    for (kind, name), each in objects.items():
        if kind != "ConfigMap":
            selector = each["spec"].get("selector") or each["spec"]["podSelector"]
            wanted = selector.get("matchLabels", selector).items()
            assert [pod for pod, has in labels.items() if wanted <= has.items()] == [name]


def test_only_the_named_callers_are_admitted(most):
    def callers(objects, name):
        [rule] = objects["NetworkPolicy", name]["spec"]["ingress"]
        return rule["from"]

    ours = {"podSelector": {"matchLabels": {"app": "ratekeeper"}}}
    assert callers(read_manifest("kubernetes.yaml"), "ratekeeper") == [{"podSelector": {}}]
    assert callers(most, "ratekeeper") == [GATEWAYS]
    assert callers(most, "ratekeeper-redis") == [ours]


def test_prometheus_is_told_of_tls_and_the_token(most):
    assert most["ServiceMonitor", "ratekeeper"]["spec"]["endpoints"] == [
        {"port": "http", "path": "/metrics", "scheme": "https", "authorization": TOKEN}
    ]


def test_rules_arrive_as_they_were_written(most):
    assert most["ConfigMap", "ratekeeper-rules"]["data"] == MOST["rules"]


def test_an_outside_redis_and_config_map_leave_only_the_service_itself(helm):
    off = {"enabled": False}
    objects = render(helm, LEAST | {"networkPolicy": off, "podDisruptionBudget": off})
    pod = pod_of(objects["Deployment", "ratekeeper"])

    assert sorted(kind for kind, _ in objects) == ["Deployment", "Service"]
    assert pod["volumes"] == [{"name": "rules", "configMap": {"name": "mine"}}]
    assert {"name": "RATEKEEPER_REDIS", "value": "redis://r:6379"} in pod["containers"][0]["env"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": ""}, "set `image`"),
        ({"existingConfigMap": ""}, "either `rules` or"),
        ({"rules": {"a.yaml": "domain: a"}}, "either `rules` or"),
        ({"redis": {}}, "name a Redis"),
        ({"redis": {"url": "redis://r", "trial": {"enabled": True}}}, "not both"),
        ({"redis": {"url": "redis://:word@r"}}, "has a password"),
        ({"redis": {"url": "redis+sentinel://r/main?sentinel_auth=word"}}, "has a password"),
        ({"redis": {"url": "embedded"}}, "redis[./]url"),
        ({"env": {"RATEKEEPER_TOKEN": "word"}}, "belongs in `existingSecret`"),
        ({"env": {"RATEKEEPER_HTTP": "0.0.0.0:80"}}, "cannot be in `env`"),
        ({"networkPolicy": {"from": []}}, "networkPolicy[./]from"),
        ({"env": {"SHADOW_MODE": "true"}}, "would do nothing"),
        ({"rules": {"login": "domain: a"}, "existingConfigMap": ""}, "would not be read"),
        ({"replicaCount": 3}, "replicaCount"),
    ],
)
def test_unsafe_or_incomplete_values_are_refused(helm, change, cause):
    with pytest.raises(ChartRefused, match=cause):
        render(helm, LEAST | change)


def test_the_guides_values_render_and_its_rules_load(helm, write):
    first, *others = code_blocks("docs/kubernetes.md", "yaml")
    values = yaml.safe_load(first)
    [additions] = [yaml.safe_load(each) for each in others if re.match("# istio.yaml", each)]
    objects = render(helm, values | additions)

    assert not load([write(objects["ConfigMap", "ratekeeper-rules"]["data"]["shop.yaml"])]).warnings
