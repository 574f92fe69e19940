"""Forks 20 workers that call a vendor as fast as they may, by each of the three ways in turn."""

import multiprocessing
import sys
from contextlib import ExitStack

from ratekeeper import Limit
from tests.client.vendor import WAYS, caller

WORKERS = 20
address, url, rate, calls, jitter = sys.argv[1:]
limit = Limit(concurrency=2) if rate == "slots" else Limit(rate) if rate else None


def work(number, ready):
    with ExitStack() as stack:
        call = caller(stack, WAYS[number % 3], address, limit, jitter=float(jitter))
        ready.wait()
        for _ in range(int(calls)):
            call(f"{url}/{number}").raise_for_status()


context = multiprocessing.get_context("fork")
ready = context.Barrier(WORKERS)
workers = [context.Process(target=work, args=(number, ready)) for number in range(WORKERS)]
for each in workers:
    each.start()
for each in workers:
    each.join()
sys.exit(any(each.exitcode for each in workers))
