"""What the service does when it is offered more than it can decide.

The calls are encoded beforehand, so that one core can offer several times what another decides.
"""

import select
import statistics
import time
from bisect import bisect_right

from bench.load import Connection
from bench.rig import Rig, print_table
from bench.traffic import PATH, Traffic, callers
from bench.versus import LIMIT, MANY, RULES
from harness.wire import DATA, FRAME, GOAWAY

SECONDS = 3
LOADS = (0.8, 20), (1.5, 20), (3, 20), (3, 1000)  # times the peak, and the deadline in ms
CALLS = 200_000  # on one connection, at most


class _Caller:
    """As Envoy, it moves to a new connection on GOAWAY, and does not send a call again."""

    def __init__(self, port: int, encoded: bytes, ends: list[int]) -> None:
        self.socket = Connection(port, PATH).socket
        self._encoded, self._ends = memoryview(encoded), ends
        self._firsts: list[int] = []  # of each burst of calls
        self._times: list[float] = []
        self._unread = b""
        self.sent = 0
        self.is_going = False

    def send(self, count: int, now: float) -> None:
        self._firsts.append(self.sent)
        self._times.append(now)
        self.socket.sendall(self._encoded[self._ends[self.sent] : self._ends[self.sent + count]])
        self.sent += count

    def _age(self, call: int, now: float) -> float:
        return now - self._times[bisect_right(self._firsts, call) - 1]

    def read(self, decided: list[float], refused: list[float]) -> bool:
        """Adds to the two lists of latencies. Returns whether it is still open."""
        try:
            received = self.socket.recv(1 << 20)
        except ConnectionResetError:
            return False
        data, at, now = self._unread + received, 0, time.perf_counter()
        while at + 9 <= len(data):
            head, _, stream = FRAME.unpack_from(data, at)
            if (end := at + 9 + (head >> 8)) > len(data):
                break
            if head & 255 == DATA:
                decided.append(self._age(stream // 2, now))
            elif head & 255 == GOAWAY:
                self.is_going = True
                first = (int.from_bytes(data[at + 9 : at + 13]) + 1) // 2
                refused += [self._age(call, now) for call in range(first, self.sent, 50)]
            at = end
        self._unread = data[at:]
        return bool(received)


def _offer(
    port: int, messages: list[bytes], peak: float, times: float, timeout_ms: int
) -> list[str]:
    """Offer some times the peak rate, and return the rates as shares of the peak."""
    model = Connection(port, PATH, timeout_ms)
    model.socket.close()
    model.acknowledge_settings()
    ends = [0]
    for index, message in enumerate(messages):
        first = len(model.unsent) if index else 0
        model.call(index, message, 0)
        ends.append(ends[-1] + sum(map(len, model.unsent[first:])))
    encoded = b"".join(model.unsent)

    active = [_Caller(port, encoded, ends) for _ in range(MANY.connections)]
    reading = {each.socket: each for each in active}
    decided: list[float] = []
    refused: list[float] = []
    began, sent, at_first = time.perf_counter(), 0, 0
    while (now := time.perf_counter()) < began + SECONDS:
        if now < began + 1:
            at_first = len(decided)
        due = int((now - began) * times * peak - sent) // len(active)
        for position, caller in enumerate(active * (due >= 16)):
            if caller.is_going or caller.sent + due > len(messages):
                caller = active[position] = _Caller(port, encoded, ends)
                reading[caller.socket] = caller
            try:
                caller.send(due, now)
            except OSError:
                caller.is_going = True
            sent += due
        for ready in select.select(list(reading), [], [], 0.0005)[0]:
            if not reading[ready].read(decided, refused):
                reading.pop(ready).is_going = True
                ready.close()
    for each in reading:
        each.close()
    in_time = [each * 1000 <= timeout_ms for each in decided]
    rates = [each / SECONDS for each in (sent, len(decided), sum(in_time))]
    rates.append(sum(in_time[at_first:]) / (SECONDS - 1))
    medians = [
        f"{statistics.median(each) * 1000:.1f}" if each else "" for each in (decided, refused)
    ]
    return [*(f"{each / peak:.0%}" for each in rates), *medians]


def run(rig: Rig, calls: int) -> None:
    rows = []
    with rig.ours(RULES) as server:
        traffic = Traffic(callers(calls // 2, calls // 2), 1, LIMIT)
        messages = Traffic(callers(CALLS, CALLS), 1, LIMIT).messages
        for times, ms in LOADS:
            # Each row has its own peak, since the machine's speed drifts.
            peak = statistics.median(traffic.measure(rig, server, MANY).rate for _ in range(3))
            shares = _offer(server.port, messages, peak, times, ms)
            rows.append([f"{ms:,} ms", f"{peak:,.0f}", *shares])
    header = ["deadline", "peak/s", "offered", "decided", "in time", "the same after 1 s"]
    print_table("Overload", [*header, "verdict, ms", "refusal, ms"], rows)
