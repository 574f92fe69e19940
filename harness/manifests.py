"""Reads Kubernetes objects from the manifests in deploy/, or as Helm renders them."""

import subprocess
from collections.abc import Mapping
from typing import Any

import yaml

from harness.processes import ROOT

CHART = ROOT / "deploy/chart"

Objects = dict[tuple[str, str], Any]
"""Objects are found by their kind and name."""


class ChartRefused(Exception):
    """Helm did not take the values, and the message is its reason."""


def objects_in(text: str) -> Objects:
    documents = filter(None, yaml.safe_load_all(text))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def read_manifest(name: str) -> Objects:
    return objects_in((ROOT / "deploy" / name).read_text())


def render(helm: str, values: Mapping[str, Any], release: str = "ratekeeper") -> Objects:
    """Return what `helm install` would create. Raises ChartRefused."""
    command = [helm, "template", release, str(CHART), "--values", "-"]
    done = subprocess.run(command, input=yaml.dump(values), capture_output=True, text=True)
    if done.returncode:
        raise ChartRefused(done.stderr)
    return objects_in(done.stdout)


def pod_of(deployment: Mapping[str, Any]) -> Any:
    return deployment["spec"]["template"]["spec"]


def withdrawal_seconds(pod: Mapping[str, Any]) -> int:
    """Return how long a withdrawn pod goes on running before it gets SIGTERM."""
    [container] = pod["containers"]
    _, seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    return int(seconds)
