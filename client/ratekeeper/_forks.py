"""Keeps the client's own probes and the application's forks apart.

grpcio cannot prepare for a fork while a thread is within a call, and the child may then crash.
An application knows when its own calls are over, but not when a probe is.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Final

MAX_DELAY: Final = 2.0  # A fork waits this long at most.

# These are not locks, since one made before gevent's patching could stop every greenlet.
_probes: set[object] = set()
_forks: set[int] = set()


def unless_forking(probe: Callable[[], bool]) -> bool:
    """Return the probe's result or, while a fork is under way, false."""
    _probes.add(token := object())
    try:
        return not _forks and probe()
    finally:
        _probes.discard(token)


def _before() -> None:
    _forks.add(threading.get_ident())
    give_up_at = time.monotonic() + MAX_DELAY
    while _probes and time.monotonic() < give_up_at:
        time.sleep(0.005)


def _in_parent() -> None:
    _forks.discard(threading.get_ident())


def _in_child() -> None:
    _forks.clear()
    _probes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
