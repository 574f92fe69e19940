"""The garbage collector is off while any thread hands over a call, and never for long."""

import gc
import time
from contextlib import ExitStack

from ratekeeper._collector import collector_paused


def test_a_pause_outlasts_the_one_that_it_joined(monkeypatch):
    monkeypatch.setattr("ratekeeper._collector._JOINS_FOR", 60)
    first = ExitStack()
    first.enter_context(collector_paused())
    with collector_paused():
        first.close()
        assert not gc.isenabled()
    assert gc.isenabled()


def test_an_old_pause_is_not_prolonged():
    first = ExitStack()
    first.enter_context(collector_paused())
    time.sleep(0.15)
    with collector_paused():
        first.close()
        assert gc.isenabled()


def test_the_applications_own_pause_stays(stack):
    stack.callback(gc.enable)
    gc.disable()
    with collector_paused():
        pass
    assert not gc.isenabled()
