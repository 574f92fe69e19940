"""Keeps Python's garbage collector from running while a call's timeout runs for nothing."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from typing import Final

LONGEST_PAUSE: Final = 2.0  # A longer timeout outlasts a collection, and so needs no pause.
_JOINS_FOR: Final = 0.1  # Threads that kept joining a pause would keep the collector off for good.

_pauses: dict[object, float] = {}  # Each has the time at which the collector was stopped.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off any collection until the end of a block, which must be short.

    grpcio fixes a call's deadline, and then allocates objects before it sends the call. Each can
    start a full collection, which takes longer than the timeout in a process with a large heap.
    """
    ours, now = _pauses.copy(), monotonic()
    began = min(ours.values(), default=now)
    is_paused_by_application = not ours and not gc.isenabled()
    if is_paused_by_application or now > began + _JOINS_FOR:
        yield
        return
    _pauses[pause := object()] = began
    try:
        gc.disable()
        yield
    finally:
        if len(_pauses) == 1:  # A fork must never find the collector off and no pause listed.
            gc.enable()
        _pauses.pop(pause, None)
        if not _pauses:  # Two threads that leave together have both counted two pauses.
            gc.enable()


def _resume_after_fork() -> None:
    """Resume the collector in a child, which lacks the thread that had paused it."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_after_fork)
