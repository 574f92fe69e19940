"""Takes a Redis away while it keeps its data, and counts what gets through."""

import os
import signal
from contextlib import contextmanager

import redis

from harness.processes import wait_until
from tests.calls import at_once, metric


def passed(service, count, attributes, **fields):
    return sum(each.allowed for each in at_once(service, count, attributes, **fields))


@contextmanager
def refusing_writes(url, *services):
    with redis.Redis.from_url(url) as client:
        client.config_set("min-replicas-to-write", 1)
        try:
            yield
        finally:
            client.config_set("min-replicas-to-write", 0)
    for each in services:
        wait_until(lambda each=each: metric(each, "redis_up"))


@contextmanager
def frozen(url):
    with redis.Redis.from_url(url) as client:
        pid = client.info()["process_id"]
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def wait_for_company(*services):
    """Wait until each instance has heard of all."""
    for each in services:
        wait_until(lambda each=each: metric(each, "instances") == len(services))
