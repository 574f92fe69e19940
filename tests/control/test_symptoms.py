"""A finding about failed requests gives the cause that they had."""

import time

import pytest

from ratekeeper_server.control.instances import summed_up
from ratekeeper_server.control.symptoms import symptoms

FULL = {"redis_error": "OOM command not allowed"}
READ_ONLY = {"redis_error": "READONLY You can't write against a read only replica"}


def findings(*timeline):
    """Take rows of a report's age in seconds and its fields. Return the findings by their flag."""
    common = {"name": "alpha", "worker": 0, "uptime": 100}
    reports = [common | fields | {"heard_at": time.time() - age} for age, fields in timeline]
    return {each.flag: each for each in symptoms(summed_up(reports[-1:], reports, True), None)}


@pytest.mark.parametrize("now", [{}, READ_ONLY, READ_ONLY | {"degraded": 1}])
def test_a_past_failure_keeps_its_own_cause(now):
    past = findings((30, FULL | {"unavailable": 2}), (0, now))["had no verdicts"]

    assert (
        past.finding
        == "2 requests got no verdict on alpha in the last minute (cause: Redis is full)"
    )
    assert past.fix == "raise maxmemory, or add shards"


def test_a_failure_without_a_cause_is_not_given_a_later_one():
    past = findings((30, {"unavailable": 2}), (0, READ_ONLY))["had no verdicts"]

    assert past.finding.endswith("in the last minute")


def test_a_finding_has_every_cause_within_its_span_and_no_earlier_one():
    causes = (30, {"redis_error": "NOAUTH"}), (5, FULL), (0, READ_ONLY)
    found = findings(*[(age, each | {"unavailable": 1}) for age, each in causes])["no verdicts"]

    assert found.finding.endswith("10 s (cause: Redis is full and Redis is read-only)")


@pytest.mark.parametrize(("report", "version"), [({"version": "0.3.1"}, "0.3.1"), ({}, "0.1.0")])
def test_an_instances_version_is_named(report, version):
    [found] = findings((0, report)).values()

    assert (found.level, found.finding) == ("ok", f"Ratekeeper {version} on alpha")
