"""examples/login and examples/saas, started and used as docs/login.md and docs/plans.md say."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import pytest

from harness.gateways import gateway, with_ports
from harness.processes import ROOT, child, free_port, is_listening, wait_until
from tests.admin import run
from tests.calls import check
from tests.docs import code_blocks
from tests.examples.test_gateways import coming_from
from tests.examples.test_gateways_reporting import listed


@pytest.fixture
def start(serve, program, stack, tmp_path):
    """Runs the three commands at the top of a page, on free ports and in a copy of examples/."""

    def launch(command, port, name):
        stack.enter_context(child(command, tmp_path / name)).wait_until(lambda: is_listening(port))

    def start(page):
        shutil.copytree(ROOT / "examples", tmp_path / "examples")
        ports = {9000: free_port()}
        commands = with_ports(code_blocks(page, "sh")[0], ports).splitlines()
        (_, _, rules, *_), (_, *app), (name, *arguments) = map(str.split, commands)
        service = serve(tmp_path / rules)
        ports |= {8080: service.http_port, 8081: service.grpc_port}
        launch([sys.executable, *app], ports[9000], "app.log")
        if name == "envoy":  # Several Envoys on one machine need the harness's options.
            assert arguments == ["-c", "examples/envoy/envoy.yaml"]
            url = stack.enter_context(gateway(program(name), tmp_path, ports))
        else:
            ports[10000] = free_port()
            config = tmp_path / "examples/nginx/ratekeeper.conf"
            config.write_text(with_ports(config.read_text(), ports))
            launch([program(name), *arguments], ports[10000], "nginx.log")
            url = f"http://127.0.0.1:{ports[10000]}"
        http = stack.enter_context(httpx.Client(base_url=url, timeout=30))
        return SimpleNamespace(service=service, http=http)

    return start


def assert_session(page, http):
    [session] = code_blocks(page, "console")
    lines = with_ports(session, {10000: http.base_url.port}).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    printed = subprocess.check_output(["sh", "-c", script], text=True)

    assert printed.splitlines() == [line for line in lines if not line.startswith("$ ")]


def log_in(http, name, password="wrong"):
    return http.post(f"/users/{name}/login", data={"password": password})


def test_a_users_login_shuts_after_five_wrong_passwords(start):
    http = start("docs/login.md").http
    assert_session("docs/login.md", http)

    with coming_from("127.0.0.2", http) as elsewhere, ThreadPoolExecutor(20) as pool:
        refused = log_in(elsewhere, "%4Bim", "sesame")
        guesses = sorted(pool.map(lambda _: log_in(elsewhere, "lee").status_code, range(20)))

    assert refused.status_code == 429
    assert int(refused.headers["retry-after"]) == pytest.approx(900, abs=30)
    assert guesses == [401] * 5 + [429] * 15


def test_an_address_is_stopped_for_guessing_widely_or_scanning(start):
    http = start("docs/login.md").http
    guesses = [log_in(http, f"user{n}").status_code for n in range(29)]
    assert log_in(http, "lee", "swordfish").status_code == 200
    guesses += [log_in(http, name).status_code for name in ("one", "more")]
    assert guesses == [401] * 30 + [429]

    assert [http.get(f"/{n}.php").status_code for n in range(20)] == [404] * 20
    assert int(http.get("/").headers["retry-after"]) == pytest.approx(600, abs=30)
    with coming_from("127.0.0.2", http) as elsewhere:
        assert elsewhere.get("/").status_code == 200


def test_each_customer_gets_the_quota_of_its_plan(start):
    saas = start("docs/plans.md")
    _, importing, upgrading = code_blocks("docs/plans.md", "sh")

    def command(line):
        done = run(saas.service, line.removeprefix("ratekeeper "), cwd=ROOT)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def wait_for_pro(key):
        look = f"header:x-api-key={key}"
        wait_until(lambda: check(saas.service, look, domain="shop", cost=0).limit.remaining > 1000)

    def get(key, **headers):
        return saas.http.get("/items", headers={"x-api-key": key, **headers})

    command("account set shop header:x-api-key=typo org=hooli plan=por")
    command(importing)
    wait_for_pro("acme-batch")
    assert_session("docs/plans.md", saas.http)

    assert listed(get("typo")) == {"monthly": 999, "burst": 59}
    assert listed(get("initech-web", plan="pro", org="acme", cookie="plan=pro"))["monthly"] == 998
    assert [listed(get(key, plan="pro"))["monthly"] for key in ("made", "up")] == [999, 998]

    items = get("acme-web").headers.get_list("ratelimit", split_commas=True)
    [seconds] = [int(each.split(";")[2][2:]) for each in items if "monthly" in each]
    assert (datetime.now(UTC) + timedelta(seconds=seconds, hours=12)).day == 17

    upgrade, usage = upgrading.splitlines()
    command(upgrade)
    wait_for_pro("initech-web")
    assert listed(get("initech-web"))["monthly"] == 999_997
    assert "initech" in command(usage)
