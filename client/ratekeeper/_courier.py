"""A thread that stays to make an event loop's calls, one at a time.

For a call that does not block, grpcio starts a thread, which ends when no call is open. So each
request of a lightly loaded application would pay for one, which is a third of a check's time.
"""

import queue  # gevent may patch its classes after our import, so they are looked up at each use.
import threading
from collections.abc import Callable
from typing import Final

_IDLE_SECONDS: Final = 20.0  # The thread ends after this long without a call.


class Courier:
    """Runs one blocking job at a time, and turns away those that would have to wait."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], Callable[[], object]]]()
        self._busy = threading.Lock()
        self._has_thread = False

    def take(self, job: Callable[[], Callable[[], object]]) -> bool:
        """Start a job if none is running. What it returns is called once the next may start."""
        if not self._busy.acquire(blocking=False):
            return False
        if not self._has_thread:
            try:
                threading.Thread(target=self._run, name="ratekeeper-calls", daemon=True).start()
            except RuntimeError:  # Python is stopping, or has no thread to spare.
                self._busy.release()
                return False
            self._has_thread = True
        self._jobs.put(job)
        return True

    def _run(self) -> None:
        while True:
            try:
                finish = self._jobs.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                if self._busy.acquire(blocking=False):
                    self._has_thread = False
                    return self._busy.release()
            else:
                self._busy.release()
                finish()
                del finish  # The client can then be freed while the thread waits.
