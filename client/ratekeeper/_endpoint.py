"""One address of the service, and what its failures say about it."""

import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Final

import grpc

from ratekeeper._channels import Channels, Target
from ratekeeper._codec import parse_one
from ratekeeper._failures import Unavailable, Undecided, call_error
from ratekeeper._forks import unless_forking
from ratekeeper._gevent import in_real_thread
from ratekeeper._types import ConfigurationError
from ratekeeper.v1 import limiter_pb2 as pb

log = logging.getLogger("ratekeeper")


SILENCES_TO_OPEN: Final = 3  # One slow moment is no outage.
QUIET_FOR: Final = 10.0  # A failure this soon after another is the same outage, and is not logged.
PROBE_PAUSE: Final = 0.25
PROBE_TIMEOUT: Final = 1.0  # A probe has at least this long, since it may have to connect.


class Endpoint:
    """An address behind a breaker.

    Any failure makes it suspect, so that other addresses are preferred. Only silence makes it
    away, so that it gets no calls at all: a service that answers without Redis still enforces
    access lists, blocks and `on_failure`, and still decides for the shards that work.
    """

    def __init__(self, address: str, target: Target) -> None:
        self.channels = Channels(address, target)
        self.is_suspect = False
        self.is_away = False
        self.is_closed = False
        self._address, self._target = address, target
        self._has_ever_answered = False
        self._silences = 0
        self._silent_at = self._failed_at = self._renewed_at = -inf
        self._lock = threading.Lock()

    def read[T](self, get: Callable[[], bytes], parse: Callable[[bytes], T], began: float) -> T:
        """Return the result of a call that `began` then, or raise the reason why it has none."""
        try:
            result = self._parsed(get, parse)
        except Unavailable as error:
            self._failed(error, began)
            raise
        self._silences, self._has_ever_answered = 0, True
        return result

    def _parsed[T](self, get: Callable[[], bytes], parse: Callable[[bytes], T]) -> T:
        try:
            return parse(get())
        except grpc.RpcError as error:
            raise call_error(error, self._has_ever_answered) from None
        except ValueError as error:  # The channel has been closed.
            raise Unavailable(error) from None

    def _failed(self, error: Unavailable, began: float) -> None:
        with self._lock:
            now = monotonic()
            # The log goes by time, since answers that need no Redis still come during its outage.
            if now > self._failed_at + QUIET_FOR:
                log.warning("Ratekeeper at %s gives no verdict: %r", self._address, str(error))
            self._failed_at = now
            if isinstance(error, Undecided):
                self._silences, self._has_ever_answered = 0, True
            elif began >= self._silent_at:  # Calls that were under way together count once.
                self._silences, self._silent_at = self._silences + 1, now
                self.is_away |= self._silences >= SILENCES_TO_OPEN
            if not self.is_suspect:
                self.is_suspect = True
                args = [weakref.ref(self)]
                threading.Thread(
                    target=_keep_probing, args=args, name="ratekeeper-probe", daemon=True
                ).start()

    def probe(self) -> bool:
        """Ask once, and return whether the address is as good as any again.

        Any answer closes the breaker, but only a verdict ends the suspicion.
        """
        # After silence the old channel may be stuck connecting, have stale addresses, or take turns
        # with a frozen instance. A new one uses only the instances that greet it.
        began = monotonic()
        is_fresh = self.is_away or self._silent_at > self._renewed_at
        channels = Channels(self._address, self._target) if is_fresh else self.channels
        timeout = max(self._target.timeout, PROBE_TIMEOUT)
        send = partial(channels.send, "Check", _probe(), timeout, 0, True)
        try:
            self._parsed(lambda: in_real_thread(send), parse_one)
            is_sound = True
        except ConfigurationError:
            is_sound = True  # Callers must get to hear of the mistake.
        except Undecided:
            is_sound = False
        except Unavailable:
            if is_fresh:
                channels.close()
            return False
        with self._lock:
            if self.is_away:
                log.info("Ratekeeper at %s answers again", self._address)
            self.channels, self._silences, self._renewed_at = channels, 0, began
            self.is_away, self.is_suspect = False, not is_sound
        return is_sound

    def close(self) -> None:
        self.is_closed = True
        self.channels.close()


def _probe() -> bytes:
    """Return a check that spends nothing. Its key is new each time, so no one shard decides."""
    return pb.CheckRequest(
        limit=pb.InlineLimit(name="probe", rate="1/s"),
        attributes=[pb.Attribute(name="probe", value=secrets.token_hex(4))],
        cost=0,
    ).SerializeToString()


def _keep_probing(reference: weakref.ref[Endpoint]) -> None:
    """Probe from a thread, so that no caller ever waits to find out whether the service is back."""
    while True:
        time.sleep(PROBE_PAUSE)  # gevent may patch this function after our import.
        endpoint = reference()
        if endpoint is None or endpoint.is_closed or unless_forking(endpoint.probe):
            return
        del endpoint  # The client can then be freed during the pause.
