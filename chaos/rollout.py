"""Replaces the manifest's pods as Kubernetes would, behind its Envoy and a name that is cached.

The pods are local processes. Every request meets a spent limit, so any answer but 429 is a lost
check. Run it as `python -m chaos.rollout`; it exits with 1 if one was lost.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
import yaml

from harness.dns import caching_name_server
from harness.gateways import gateway
from harness.manifests import pod_of, read_manifest, withdrawal_seconds
from harness.processes import Child, child, find_program, free_port, wait_until
from harness.servers import RATEKEEPER, local_redis

DNS_SECONDS = 30
RULES = "{domain: shop, limits: [{name: spent, rate: 1/d, algorithm: sliding_log}]}"
SPEC = read_manifest("kubernetes.yaml")["Deployment", "ratekeeper"]


class Deployment:
    """Keeps pods, each on a loopback address of its own, and lists those that DNS should name."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack, self._started = folder, stack, 0
        self._redis = stack.enter_context(local_redis(folder))
        self.port = free_port()
        self.listed: dict[str, Child] = {}
        (folder / "rules.yaml").write_text(RULES)
        for _ in range(SPEC["spec"]["replicas"]):
            self._add_pod()

    def _add_pod(self) -> None:
        self._started += 1
        host = f"127.0.1.{self._started}"
        command = [RATEKEEPER, "serve", "rules.yaml", "--redis", self._redis]
        command += ["--grpc", f"{host}:{self.port}", "--http", f"{host}:0", "--admin", f"{host}:0"]
        pod = self._stack.enter_context(child(command, self._folder / f"{host}.log"))
        pod.wait_until(lambda: "ready:" in pod.log)
        self.listed[host] = pod

    def roll(self, withdrawal: float) -> None:
        """Replace each pod. Like Kubernetes, this does not wait for one to end before the next."""
        old = dict(self.listed)
        for host, pod in old.items():
            self._add_pod()
            time.sleep(SPEC["spec"]["minReadySeconds"])
            del self.listed[host]
            threading.Timer(withdrawal, pod.process.terminate).start()
        for pod in old.values():
            pod.process.wait()


def _envoy_config(dns_port: int) -> str:
    """Return the manifest's Envoy on loopback, asking our name server."""
    text = read_manifest("kubernetes-envoy.yaml")["ConfigMap", "ratekeeper-envoy"]["data"]
    local = text["envoy.yaml"].replace("0.0.0.0", "127.0.0.1")
    config = yaml.safe_load(local.replace("address: app,", "address: 127.0.0.1,"))
    extension = "envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig"
    config["typed_dns_resolver_config"] = {
        "name": "envoy.network.dns_resolver.cares",
        "typed_config": {
            "@type": f"type.googleapis.com/{extension}",
            "resolvers": [{"socket_address": {"address": "127.0.0.1", "port_value": dns_port}}],
        },
    }
    return yaml.dump(config)


def statuses_during_a_rollout(envoy: str, withdrawal: float) -> Counter[int]:
    statuses = Counter[int]()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pods = Deployment(folder, stack)
        # The cache is filled just before the rollout begins, which is the worst case.
        dns = stack.enter_context(caching_name_server(lambda: list(pods.listed), DNS_SECONDS))
        ports = {8081: pods.port, 9000: free_port()}
        url = stack.enter_context(gateway(envoy, folder, ports, lambda _: _envoy_config(dns)))
        http = stack.enter_context(httpx.Client(timeout=10))
        wait_until(lambda: http.get(url).status_code == 429)
        rollout = threading.Thread(target=pods.roll, args=[withdrawal])
        old = list(pods.listed.values())
        rollout.start()
        # The last answers must come from the new pods alone, and so the loop outlasts the rollout.
        ends_at = float("inf")
        while time.monotonic() < ends_at:
            statuses[http.get(url).status_code] += 1
            time.sleep(0.005)
            if not rollout.is_alive():
                ends_at = min(ends_at, time.monotonic() + 5)
        if any(pod.process.poll() != 0 for pod in old):
            raise RuntimeError("an old pod was not replaced, or did not stop cleanly")
    return statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--withdrawal",
        type=float,
        default=withdrawal_seconds(pod_of(SPEC)),
        help="the seconds from a pod's withdrawal to its SIGTERM; the manifest's by default",
    )
    withdrawal = parser.parse_args().withdrawal
    envoy = find_program("envoy") or sys.exit("envoy is not installed")
    statuses = statuses_during_a_rollout(envoy, withdrawal)
    lost = statuses.total() - statuses[429]
    print(f"With a withdrawal of {withdrawal:g} s, {lost} of {statuses.total()} checks were lost.")
    sys.exit(lost > 0)


if __name__ == "__main__":
    main()
