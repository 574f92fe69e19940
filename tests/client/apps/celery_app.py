"""Uses its client while it is imported, which is before Celery forks its pool."""

import os

from celery import Celery

from tests.client.apps.every_call import every_call

app = Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"])
every_call()


@app.task(name="work")
def work(hold_for):
    return os.getpid(), every_call(hold_for)
