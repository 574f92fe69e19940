"""A WSGI application for gunicorn's gevent worker, which also runs as a script."""

import json
import os
import socket

import gevent

from harness.processes import wait_until
from ratekeeper import Client, _forks
from tests.client.apps.every_call import every_call


def turns_of_others_during(work):
    """Return how often another greenlet runs meanwhile, if it wants to every 10 ms."""
    turns = []

    def other():
        while True:
            gevent.sleep(0.01)
            turns.append(None)

    greenlet = gevent.spawn(other)
    work()
    greenlet.kill()
    return len(turns)


def trial():
    if os.environ["INIT_GEVENT"]:
        import grpc.experimental.gevent

        grpc.experimental.gevent.init_gevent()
    calls = [gevent.spawn(every_call, hold_for=1.2) for _ in range(5)]
    seen = {"calls": [each.get() for each in calls]}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Client(f"127.0.0.1:{silent.getsockname()[1]}", domain="test", timeout=0.3) as unanswered,
    ):
        seen["in check"] = turns_of_others_during(lambda: unanswered.check({}))
        # This greenlet can see a probe under way only if the probe lets it run.
        seen["in probe"] = wait_until(lambda: len(_forks._probes), 5)
    return seen


def app(_, start_response):
    start_response("200 OK", [])
    return [json.dumps(trial()).encode()]


if __name__ == "__main__":
    print(json.dumps(trial()))
