"""The Grafana dashboard and the alert rules name only what an instance really exports."""

import json
import re
from collections import defaultdict

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness.processes import ROOT
from tests.calls import ask

RULES = """
domain: test
limits: [{name: each, per: user, rate: 1/d}]
"""
EXAMPLES = ROOT / "examples/monitoring"
ADDED_BY_PROMETHEUS = {"job", "instance"}


def queries():
    """Each query, with the text that shows its labels."""
    dashboard = json.loads((EXAMPLES / "grafana.json").read_text())
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield pytest.param(target["expr"], target["legendFormat"], id=panel["title"])
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            yield pytest.param(variable["query"], "", id=variable["name"])
    for group in yaml.safe_load((EXAMPLES / "alerts.yaml").read_text())["groups"]:
        for rule in group["rules"]:
            yield pytest.param(rule["expr"], str(rule["annotations"]), id=rule["alert"])


@pytest.fixture(scope="module")
def exported(shared_instance):
    """For each metric, the values of each of its labels."""
    ask(shared_instance, "user=ann")
    text = httpx.get(f"{shared_instance.http}/metrics").text
    metrics = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = metrics.setdefault(sample.name, defaultdict(set))
            for name, value in sample.labels.items():
                labels[name].add(value)
    # The parser adds `_total` to a counter that lacks it; Prometheus would not.
    return {name: labels for name, labels in metrics.items() if re.search(rf"\n{name}\b", text)}


def unknown_names(query, caption, exported):
    selectors = re.findall(r"(\w+_\w+)\b(?!\()(?:\{(.*?)\})?", re.sub(r"\[.*?\]", "", query))
    assert selectors
    grouped = re.findall(r"\b(?:by|without|on) \((.*?)\)", query)
    listed = re.findall(r"label_values\(.*, (\w+)\)", query)
    shown = re.findall(r"\{\{(?: \$labels\.)?(\w+)", caption)
    used = re.findall(r"\w+", " ".join(grouped + listed + shown))
    unknown = set()
    for metric, selector in selectors:
        if metric not in exported:
            unknown.add(metric)
            continue
        labels = exported[metric]
        matchers = re.findall(r'(\w+)([=!~]+)"(.*?)"', selector)
        unknown |= {*used, *(name for name, _, _ in matchers)} - {*labels, *ADDED_BY_PROMETHEUS}
        unknown |= {
            value
            for name, _, value in matchers
            if not value.startswith("$") and value not in labels.get(name, ())
        }
    return unknown


@pytest.mark.parametrize(("query", "caption"), list(queries()))
def test_every_metric_and_label_exists(query, caption, exported):
    assert unknown_names(query, caption, exported) == set()


def test_wrong_names_would_be_noticed(exported):
    query = 'sum by (a) (ratekeeper_decisions_total{b=~"$x", result="c"}) / ratekeeper_d'
    found = unknown_names(query, "{{e}} {{ $labels.f }}", exported)
    assert found == {"a", "b", "c", "ratekeeper_d", "e", "f"}
