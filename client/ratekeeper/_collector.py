"""Keeps Python's garbage collector from running while a call's timeout runs for nothing."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

LONGEST_PAUSE: Final = 2.0  # A longer timeout outlasts a collection, and so needs no pause.

_pauses: set[object] = set()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off any collection until the end of a block, which must be short.

    grpcio fixes a call's deadline, and then allocates objects before it sends the call. Each can
    start a full collection, which takes longer than the timeout in a process with a large heap.
    """
    if not gc.isenabled():  # The application or another thread has paused it, and will resume it.
        yield
        return
    _pauses.add(pause := object())
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_after_fork() -> None:
    """Resume the collector in a child, which lacks the thread that had paused it."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_after_fork)
