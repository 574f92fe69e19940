"""TLS, client certificates and the token."""

import socket
import ssl
import subprocess

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness.servers import RATEKEEPER
from ratekeeper import TLS, Client, ConfigurationError
from tests.calls import ask, channel, error_of

RULES = """
domain: test
limits: [{name: each, per: "header:authorization", rate: 2/d}]
"""
TOKEN = "s3cr3t-t0ken"


def issue(folder, name, authority):
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    certificate.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
    certificate.private_key_pem.write_to_path(folder / f"{name}.key")
    authority.cert_pem.write_to_path(folder / f"{name}-ca.pem")


def trusting(folder, with_certificate=False):
    context = ssl.create_default_context(cafile=folder / "server-ca.pem")
    if with_certificate:
        context.load_cert_chain(folder / "client.pem", folder / "client.key")
    return context


def status(service, context):
    url = f"https://127.0.0.1:{service.http_port}/check/test"
    try:
        return httpx.get(url, verify=context).status_code
    except httpx.TransportError:
        return None


@pytest.fixture
def tls(tmp_path):
    issue(tmp_path, "server", trustme.CA())
    issue(tmp_path, "client", trustme.CA())
    return "--tls-cert", "server.pem", "--tls-key", "server.key"


def test_mutual_tls_on_both_ports(serve, tls, tmp_path):
    service = serve(RULES, *tls, "--tls-client-ca", "client-ca.pem")
    ca, cert, key = (tmp_path / name for name in ("server-ca.pem", "client.pem", "client.key"))

    assert status(service, trusting(tmp_path)) is None
    assert status(service, trusting(tmp_path, with_certificate=True)) == 200
    assert error_of(ask, service, "a=1").code() == grpc.StatusCode.UNAVAILABLE
    with Client(service.grpc, domain="test", tls=TLS(ca=ca, cert=cert, key=key), timeout=9) as good:
        assert good.check({}).remaining == 0
    assert "Traceback" not in service.log


def test_renewed_certificates_load_and_bad_ones_do_not(serve, tls, tmp_path):
    service = serve(RULES, *tls, "--tls-client-ca", "client-ca.pem")
    old_both = trusting(tmp_path, with_certificate=True)
    issue(tmp_path, "server", trustme.CA())
    old_client = trusting(tmp_path, with_certificate=True)
    assert (status(service, old_both), status(service, old_client)) == (None, 200)

    issue(tmp_path, "client", trustme.CA())
    new = trusting(tmp_path, with_certificate=True)
    assert (status(service, old_client), status(service, new)) == (None, 200)

    (tmp_path / "server.key").write_text("half writ")
    assert [status(service, new) for _ in range(2)] == [429, 429]
    assert service.log.count("the old certificate stays") == 1
    new.set_alpn_protocols(["h2"])
    plain = socket.create_connection(("127.0.0.1", service.grpc_port))
    with new.wrap_socket(plain, server_hostname="127.0.0.1") as secured:
        assert secured.selected_alpn_protocol() == "h2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tls-cert server.pem", "needs both"),
        ("--tls-client-ca client-ca.pem", "needs both"),
        ("--tls-cert server.pem --tls-key client.key", "its unencrypted key"),
        ("--tls-cert server.pem --tls-key server.key --tls-client-ca client.key", "must hold PEM"),
        ("--token sécret", "printable ASCII"),
    ],
)
def test_a_bad_set_up_stops_the_start(write, tls, tmp_path, options, message):
    command = [RATEKEEPER, "serve", write(RULES), "--redis", "embedded", *options.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=30)

    assert done.returncode and message in done.stderr
    assert "sécret" not in done.stderr


def test_the_token(serve):
    service = serve(RULES, "--log-level", "debug", env={"RATEKEEPER_TOKEN": TOKEN + "\n"})

    def get(path, **headers):
        return httpx.get(service.http + path, headers=headers).status_code

    assert [get("/healthcheck"), get("/livez")] == [200, 200]
    for path in "/check/test", "/auth_request/test", "/json", "/metrics", "/release/x":
        assert {
            get(path),
            get(path, authorization="Bearer no"),
            get(path, authorization=TOKEN),
        } == {401}
    assert "calls come without the right token" in service.log
    # An end user's own Authorization names the bucket. Ours does not.
    gateway = {"ratekeeper-token": TOKEN}
    assert [get("/check/test", authorization="Bearer kim", **gateway) for _ in "123"] == [
        200,
        200,
        429,
    ]
    assert [get("/check/test", authorization=f"bearer {TOKEN}"), get("/check/test", **gateway)] == [
        200,
        200,
    ]

    assert error_of(ask, service, "a=1").code() == grpc.StatusCode.UNAUTHENTICATED
    assert health_pb2_grpc.HealthStub(channel(service.grpc)).Check(health_pb2.HealthCheckRequest())
    with Client(service.grpc, domain="test", token=TOKEN, timeout=9) as good:
        assert good.check({}).reason == "rate"
    with (
        Client(service.grpc, domain="test", token="no", timeout=9) as bad,
        pytest.raises(ConfigurationError),
    ):
        bad.check({})
    assert TOKEN not in service.log
