"""Runs in a container, in Envoy Gateway's place: it serves /plane/rules.json with mutual TLS."""

import json
import signal
import time
from pathlib import Path

import grpc

from harness.control_plane import ControlPlane

key, cert, ca = (Path("/certs", name).read_bytes() for name in ("tls.key", "tls.crt", "ca.crt"))
credentials = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=True)
plane = ControlPlane(18001, credentials, host="0.0.0.0")
plane.publish("1", json.loads(Path("/plane/rules.json").read_text()))
while not any(each.version_info == "1" for each in plane.requests):
    time.sleep(0.05)
print(f"{plane.requests[0].node.id} took the rules", flush=True)
signal.pause()
