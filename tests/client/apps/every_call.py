"""Makes each kind of call, among them all that use callbacks, queues or threads."""

import os
import time
import uuid

import requests

from ratekeeper import Client, Limit
from ratekeeper.requests import PacedAdapter

limiter = Client(os.environ["LIMITER"], domain="test", timeout=10)
RATE, SLOT = Limit("9/d"), Limit(concurrency=1, lease="1s")


def every_call(hold_for=0.0):
    key, seen = {"key": uuid.uuid4()}, {}
    with limiter.hold(key, limit=SLOT):
        time.sleep(hold_for)
        seen["renewed"] = not limiter.check(key, limit=SLOT)
    seen["released"] = bool(limiter.check(key, limit=SLOT))
    limiter.settle(limiter.check(key, 5, limit=RATE, estimate=True), 2)
    seen["settled"] = limiter.usage(key, limit=RATE)[0].used
    limiter.pause(key, 60, limit=RATE)
    seen["paused"] = limiter.check(key, limit=RATE).reason.value
    with requests.Session() as session:
        session.trust_env = False
        session.mount("http://", PacedAdapter(limiter, Limit("100/s")))
        seen["vendor"] = session.get(os.environ["VENDOR"]).status_code
    return seen
