import signal

import httpx
import pytest

from harness.processes import wait_until
from tests.calls import ask, descriptor, metric, passes, remaining


def rules(count):
    return f"domain: test\ndescriptors: [{{key: user, rate_limit: {{rate: {count}/y}}}}]\n"


def in_force(service):
    status = ask(service, descriptor("user=kim", cost=0)).statuses[0]
    return status.current_limit.requests_per_unit


def edit(folder, text):
    (folder / "rules.yaml").write_text(text)


def rename(folder, text):
    (folder / ".new").write_text(text)
    (folder / ".new").rename(folder / "rules.yaml")


def update_config_map(folder, text):
    """As the kubelet does: write a new hidden folder, and swap one symlink."""
    version = folder / f"..{len(list(folder.iterdir()))}"
    version.mkdir()
    edit(version, text)
    (folder / "..data_tmp").symlink_to(version.name)
    (folder / "..data_tmp").rename(folder / "..data")
    if not (folder / "rules.yaml").exists():
        (folder / "rules.yaml").symlink_to("..data/rules.yaml")


@pytest.mark.parametrize("update", [edit, rename, update_config_map])
@pytest.mark.parametrize("named", ["", "rules.yaml"], ids=["folder", "file"])
def test_an_update_applies_and_counts_survive(serve, tmp_path, update, named):
    folder = tmp_path / "config"
    folder.mkdir()
    update(folder, rules(10))
    service = serve(folder / named)
    ask(service, "user=kim", hits_addend=3)

    for count in 20, 30:
        update(folder, rules(count))
        wait_until(lambda count=count: in_force(service) == count)
        assert remaining(service, "user=kim") == count - 3


def test_sighup_reloads(serve):
    service = serve(rules(10))
    service.process.send_signal(signal.SIGHUP)

    wait_until(lambda: service.log.count("loaded rules") == 2)


def test_bad_rules_leave_the_last_good_ones(serve, write):
    service = serve(rules(10))
    version = service.log.split("version ")[1][:12]

    for failures, text in enumerate([rules(20).replace("rate:", "rat:"), ""], 1):
        write(text)
        wait_until(lambda failures=failures: metric(service, "reload_failures_total") == failures)
        assert in_force(service) == 10
    assert "rules.yaml:2: unknown key `rat`; did you mean `rate`?" in service.log
    assert f'version="{version}"' in httpx.get(f"{service.http}/metrics").text

    write(rules(30))
    wait_until(lambda: in_force(service) == 30)


def test_a_list_file_reloads_even_after_it_went_missing(serve, write):
    listed = write("192.0.2.1", "bad.txt")
    service = serve("{domain: test, access: [{deny: {file: bad.txt}}]}")
    listed.unlink()
    wait_until(lambda: metric(service, "reload_failures_total"))
    assert not passes(service, "client_ip=192.0.2.1")

    write("192.0.2.2", "bad.txt")
    wait_until(lambda: passes(service, "client_ip=192.0.2.1"))
    assert service.log.count("loaded rules") == 2


@pytest.mark.parametrize(
    "bad",
    [rules(20).replace("rate:", "rat:"), "domain: [", "", f"{rules(20)}---\n{rules(30)}"],
    ids=["a wrong key", "not YAML", "empty", "a domain twice"],
)
def test_a_bad_file_holds_back_no_other_domain(serve, write, bad):
    def other(count):
        return rules(count).replace("test", "other")

    write(other(1), "rules/other.yaml")
    service = serve(write(rules(10), "rules/test.yaml").parent)
    write(bad, "rules/test.yaml")
    wait_until(lambda: metric(service, "reload_failures_total"))
    for count in 2, 3:
        write(other(count), "rules/other.yaml")
        wait_until(lambda count=count: remaining(service, "user=kim", domain="other") == count)

    assert in_force(service) == 10


def test_a_domain_that_moves_into_a_bad_file_keeps_its_rules_until_that_is_mended(serve, write):
    path = write(rules(10), "rules/old.yaml")
    service = serve(path.parent)
    write(f"domain: other\n---\n{rules(20)}".replace("rate:", "rat:"), "rules/new.yaml")
    path.unlink()
    wait_until(lambda: "in 2 domains" in service.log)
    assert in_force(service) == 10

    write("domain: other", "rules/new.yaml")
    wait_until(lambda: in_force(service) == 0)
