"""`validate` on manifests, and as envoyproxy/ratelimit would read the files."""

import pytest

from tests.command_line import run

MANIFEST = """\
apiVersion: v1
kind: Service
---
apiVersion: v1
kind: ConfigMap
metadata: {name: envoy}
data:
  envoy.yaml: |
    filter:
      domain: shop
---
apiVersion: v1
kind: ConfigMap
metadata: {name: rules}
data:
  denied.txt: "192.0.2.1"
  shop.yaml: |
    domain: shop
    access: [{deny: {file: denied.txt}}]
    limits:
      - {name: all, rate: %s}
"""
PART = "domain: shop\ndescriptors: [{key: %s, rate_limit: {unit: day, requests_per_unit: 1}}]"


def test_the_rules_in_a_config_map_are_checked_with_the_manifests_lines(write):
    assert run("validate", write(MANIFEST % "5/m"))[0] == "OK: 1 limit in 1 domain\n"
    path = write(MANIFEST % "often")

    [error] = run("validate", path, code=1)[1].splitlines()
    assert error.startswith(f"{path}:21: ") and "often" in error


def test_a_list_as_kubectl_prints_it_is_a_manifest_too(write):
    entry = '{"kind": "ConfigMap", "data": {"a.yaml": "domain: a\\ndescriptors: []"}}'
    path = write(f'{{"apiVersion": "v1", "kind": "List", "items": [{entry}]}}')

    assert run("validate", path)[0] == "OK: 0 limits in 1 domain\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [("{}", "no ConfigMap with rules"), ('{"../a": "domain: a"}', "a file's name")],
)
def test_a_manifest_without_rule_files_is_an_error(write, data, words):
    path = write(f"apiVersion: v1\nkind: ConfigMap\ndata: {data}")

    assert words in run("validate", path, code=1)[1]


def test_the_peers_variables_say_how_and_where_to_read(write, tmp_path, monkeypatch):
    paths = [write(PART % key, f"ratelimit/config/{key}") for key in "ab"]
    assert "also in" in run("validate", "--envoy-env", *paths, code=1)[1]

    monkeypatch.setenv("MERGE_DOMAIN_CONFIG", "true")
    assert "2 limits in 1 domain" in run("validate", "--envoy-env", *paths)[0]
    monkeypatch.setenv("RUNTIME_ROOT", str(tmp_path))
    monkeypatch.setenv("RUNTIME_SUBDIRECTORY", "ratelimit")
    assert "2 limits in 1 domain" in run("validate", "--envoy-env")[0]


def test_a_variable_that_would_stop_the_start_is_an_error(monkeypatch):
    monkeypatch.setenv("CONFIG_TYPE", "GRPC_XDS_SOTW")
    assert "by xDS" in run("validate", "--envoy-env")[0]

    monkeypatch.setenv("REDIS_PERSECOND", "true")
    assert "REDIS_PERSECOND cannot be honoured" in run("validate", "--envoy-env", code=1)[1]


def test_an_entry_that_a_pod_would_skip_is_named(write):
    path = write((MANIFEST % "5/m") + "  login: 'domain: other'")

    assert f"{path}: in `login`: skipped" in run("validate", path)[1]
