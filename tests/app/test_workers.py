"""Several workers, and connections that age out."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from harness.processes import free_port, is_listening, wait_until
from harness.servers import RATEKEEPER, local_redis
from tests.calls import check, error_of

RULES = "{domain: test, limits: [{name: all, rate: %d/d}]}"


def workers(service):
    return {
        each
        for each in psutil.Process(service.process.pid).children()
        if each.status() != "zombie" and each.name() != "sh"
    }


def get(service):
    with httpx.Client(verify=False) as fresh:
        return fresh.get(f"{service.http}/check/test")


def test_workers_share_ports_and_counts_and_a_dead_one_is_replaced(serve, write):
    service = serve(RULES % 30, "--workers", "3")
    with ThreadPoolExecutor(4) as pool:
        assert sum(reply.is_success for reply in pool.map(get, [service] * 60)) == 30
    first = workers(service)
    assert len(first) == 3

    write(RULES % 50)
    wait_until(lambda: service.log.count("loaded rules") == 2)
    write("bad: rules")
    wait_until(lambda: "the new rules are bad" in service.log)
    for each in first:
        each.kill()
    wait_until(lambda: len(workers(service) - first) == 3)
    # They start with the last good rules.
    assert sum(get(service).is_success for _ in range(30)) == 20
    assert httpx.get(f"{service.http}/healthcheck").is_success

    service.process.terminate()
    assert service.process.wait(10) == 0
    assert (service.log.count("ready:"), service.log.count("Traceback")) == (1, 0)


def test_workers_do_not_outlive_their_supervisor(serve):
    service = serve(RULES % 1, "--workers", "2")
    service.process.send_signal(signal.SIGKILL)

    wait_until(lambda: not is_listening(service.grpc_port))


@pytest.mark.parametrize("message", ["cannot listen", "refused our credentials"])
def test_workers_that_cannot_start_say_why(serve, write, stack, tmp_path, message):
    url = stack.enter_context(local_redis(tmp_path / "redis"))
    taken = serve(RULES % 1, "--workers", "2").grpc_port
    port = taken if message == "cannot listen" else free_port()
    command = [
        RATEKEEPER,
        "serve",
        write(RULES % 1),
        "--workers",
        "2",
        "--grpc",
        f"127.0.0.1:{port}",
    ]
    command += ["--http", "127.0.0.1:0", "--redis", url.replace("//", "//me:wrong@")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)

    assert done.returncode == 1 and message in done.stderr


def test_connections_age_out_without_failing_a_call(serve):
    service = serve(RULES % 10**6, "--max-connection-age", "0.2")
    peers = {service.grpc_port: set(), service.http_port: set()}

    def has_seen_several():
        assert not error_of(check, service)
        assert http.get("/check/test").is_success
        for each in psutil.Process(service.process.pid).net_connections():
            if each.raddr and each.laddr.port in peers:
                peers[each.laddr.port].add(each.raddr)
        return all(len(each) > 3 for each in peers.values())

    with httpx.Client(base_url=service.http) as http:
        wait_until(has_seen_several)


def test_the_ports_close_while_workers_drain(serve):
    rules = "{domain: test, limits: [{name: a, rate: 1/4s, algorithm: leaky_bucket, burst: 1}]}"
    service = serve(rules, "--workers", "2")
    get(service)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(get, service)
        wait_until(lambda: check(service, cost=0).limit.remaining == 0)
        service.process.terminate()
        wait_until(lambda: not is_listening(service.http_port))

        assert not waiting.done() and waiting.result().is_success
