"""Runs containers as locked down as a restricted pod is, on a network of the test's own."""

import itertools
import secrets
from contextlib import suppress
from dataclasses import dataclass

import httpx
import trustme
from docker.errors import ImageNotFound

from harness.processes import free_port, wait_until


@dataclass
class Running:
    container: object
    ports: dict[int, int]  # Each port of the container is published as one on loopback.

    def address(self, port):
        return f"127.0.0.1:{self.ports[port]}"

    @property
    def grpc(self):
        return self.address(8081)

    @property
    def log(self):
        return self.container.logs().decode()

    def wait_for(self, path="/healthcheck", port=8080, scheme="http"):
        """Probe as the kubelet does, which checks no certificate."""

        def answers():
            self.container.reload()
            assert self.container.status != "exited", self.log
            with suppress(httpx.TransportError):
                return httpx.get(f"{scheme}://{self.address(port)}{path}", verify=False).is_success

        wait_until(answers, 60)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.container.stop(timeout=25)
        return self.container.wait()["StatusCode"]


class Containers:
    """Starts containers that find each other by name, and removes them when the test ends."""

    def __init__(self, engine, network, folder, stack):
        self._engine, self._network, self._stack = engine, network, stack
        self._folders = (folder / f"mount-{number}" for number in itertools.count())

    def run(self, name, image, *, ports=(), files=None, **options):
        """Start a container. `files` has the contents of each folder that is mounted in it."""
        try:
            self._engine.images.get(image)
        except ImageNotFound:
            self._engine.images.pull(image)
        published = {port: free_port() for port in ports}
        container = self._engine.containers.create(
            image,
            name=f"ratekeeper-test-{secrets.token_hex(4)}",
            network=self._network.name,
            networking_config={
                self._network.name: self._engine.api.create_endpoint_config(aliases=[name])
            },
            ports={f"{inner}/tcp": ("127.0.0.1", outer) for inner, outer in published.items()},
            volumes=[f"{self._written(each)}:{path}:ro" for path, each in (files or {}).items()],
            # Podman would give a read-only root a writable /tmp, and Kubernetes does not.
            tmpfs={"/tmp": "ro", "/var/tmp": "ro"},
            read_only=True,
            cap_drop=["ALL"],
            security_opt=["no-new-privileges"],
            **options,
        )
        self._stack.callback(container.remove, force=True, v=True)
        container.start()
        return Running(container, published)

    def redis(self, name="redis"):
        return self.run(name, "redis:7", command=["redis-server", "--save", ""], user="999")

    def _written(self, files):
        folder = next(self._folders)
        folder.mkdir()
        folder.chmod(0o755)  # The container's user is not the test's.
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        return folder


def tls_secret(authority: trustme.CA, host: str) -> dict[str, str]:
    """Return the files of a Secret of the type kubernetes.io/tls."""
    own = authority.issue_cert(host)
    blobs = {
        "tls.crt": own.cert_chain_pems[0],
        "tls.key": own.private_key_pem,
        "ca.crt": authority.cert_pem,
    }
    return {name: blob.bytes().decode() for name, blob in blobs.items()}
