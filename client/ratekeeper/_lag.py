"""Measures how long this process's own threads hold its calls up."""

import sys
import threading
from math import inf
from time import monotonic, process_time, sleep
from typing import Final

SAMPLE_EVERY: Final = 0.02  # This is CPU time, so an idle process hardly ever pays for a sample.
REMEMBERED_FOR: Final = 2.0
# A call gives the interpreter up several times, and Python does not hand it back in turn: beside
# four busy threads most waits take 5 ms, and some take 400 ms.
ALLOWANCE_PER_THREAD: Final = 0.1
MAX_ALLOWANCE: Final = 1.0
_NAP: Final = 20e-6  # This is long enough for a waiting thread to take the interpreter.


class Lag:
    """Tells how much longer than its timeout a call needs because other threads are busy.

    A deadline starts to run before grpcio sends the call. Without an allowance, the time spent
    waiting for the interpreter would count as the service's silence.
    """

    def __init__(self) -> None:
        self._sample_due = -inf
        self._forget_at = -inf

    def allowance(self) -> float:
        """Return the seconds to add, which are 0 unless threads have lately been kept waiting."""
        if process_time() > self._sample_due:
            self._sample()
        if monotonic() >= self._forget_at:
            return 0.0
        return min(ALLOWANCE_PER_THREAD * threading.active_count(), MAX_ALLOWANCE)

    def _sample(self) -> None:
        began, cpu_before = monotonic(), process_time()
        sleep(_NAP)
        now, cpu = monotonic(), process_time()
        waited, interval = now - began, sys.getswitchinterval()
        # A busy thread keeps the interpreter for a whole switch interval. If this process did no
        # work meanwhile, the wait was for the machine, which says nothing about the next call.
        if waited >= interval and cpu - cpu_before >= interval / 5:
            self._forget_at = now + REMEMBERED_FOR
        # This comes last, so that threads which arrive during a sample take their own.
        self._sample_due = cpu + SAMPLE_EVERY
