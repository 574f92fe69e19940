"""Runs several copies of the service as processes, and replaces any that dies."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Final

from ratekeeper_server.rules import live
from ratekeeper_server.rules.live import POLL_SECONDS, LiveRules

log = logging.getLogger(__name__)

RESTART_PAUSE: Final = 1.0  # Two starts of one worker are at least this many seconds apart.
_SIGNALS: Final = signal.SIGHUP, signal.SIGINT, signal.SIGTERM


class WorkerFailed(Exception):
    """A worker ended before the service was ready."""


def supervise(
    count: int,
    work: Callable[[int], None],
    rules: LiveRules,
    has_started: Callable[[], bool],
    on_stop: Callable[[], None],
) -> None:
    """Raises WorkerFailed if one stops before the service has started."""
    signals: list[int] = []
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))

    def run(index: int) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        live.log.disabled = True  # The supervisor reports on the rules, so that it is said once.
        work(index)

    def start(index: int) -> tuple[BaseProcess, float]:
        process = multiprocessing.get_context("fork").Process(target=run, args=[index])
        process.start()
        return process, time.monotonic()

    workers = [start(index) for index in range(count)]
    try:
        while not {signal.SIGINT, signal.SIGTERM} & set(signals):
            wait([each.sentinel for each, _ in workers if each.is_alive()], POLL_SECONDS)
            is_asked = signal.SIGHUP in signals
            if is_asked:
                signals.remove(signal.SIGHUP)
                for process, _ in workers:
                    if process.is_alive() and process.pid:
                        os.kill(process.pid, signal.SIGHUP)
            rules.poll(is_asked)  # A replacement worker must start with the last good rules.
            for index, (process, started_at) in enumerate(workers):
                if process.is_alive() or signals:
                    continue
                if not has_started():
                    raise WorkerFailed("a worker could not start; the log says why")
                if time.monotonic() > started_at + RESTART_PAUSE:
                    log.error("worker %d ended with %s; replacing it", index, process.exitcode)
                    workers[index] = start(index)
    finally:
        on_stop()
        for process, _ in workers:
            process.terminate()
        for process, _ in workers:
            process.join()
