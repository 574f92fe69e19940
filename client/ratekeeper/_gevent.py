"""Keeps a long wait inside grpcio from stopping every greenlet of a process."""

import sys
from collections.abc import Callable
from typing import cast


def in_real_thread[T](wait: Callable[[], T]) -> T:
    """Run `wait` in this thread or, if gevent has made threads into greenlets, in a real one."""
    monkey = sys.modules.get("gevent.monkey")
    if not (monkey and monkey.is_module_patched("threading")):
        return wait()

    def outcome() -> T | Exception:
        try:
            return wait()
        except Exception as error:  # gevent would print the traceback of one that is raised.
            return error

    result = sys.modules["gevent"].get_hub().threadpool.apply(outcome)
    if isinstance(result, Exception):
        raise result
    return cast(T, result)
