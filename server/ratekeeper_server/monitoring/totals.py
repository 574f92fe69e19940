"""What the workers of an instance share through memory: totals, and reports that Redis missed."""

import marshal
import mmap
import struct
from collections import Counter
from typing import Any, Final
from zlib import crc32

type Key = tuple[Any, ...]
"""("event", kind), ("limit", domain, label, column), or (histogram, a bucket's index or "sum").

UNSENT is the one key whose value can fall.
"""
type Sums = dict[Key, float]
UNSENT: Final = "gauge", "unsent"
INLINE_NAME: Final = "", "(inline)"

RESULTS: Final = "allowed", "near_limit", "refused", "shadow_refused", "refused_by_other"
"""What a limit may say of a request, as the metrics name it."""
EXTRA_HITS: Final = "extra_within", "extra_near", "extra_over"
"""Cost beyond 1 for each request, in the order of the tally's `hits`."""

_ROOM: Final = 64 << 20  # Each worker has this much, of which only what is written takes memory.
_HEAD: Final = struct.Struct("<II")  # The head has the length and a checksum.


def new_slots(workers: int) -> list[mmap.mmap]:
    return [mmap.mmap(-1, _ROOM) for _ in range(workers)] if workers > 1 else []


class Totals:
    """Keeps one worker's totals, and adds up those of all."""

    def __init__(self, slots: list[mmap.mmap], worker: int) -> None:
        self._slots, self._worker = slots, worker
        self._last_read: list[tuple[Sums, list[Any]]] = [({}, []) for _ in slots]
        self.unheard: list[Any] = []  # These are our latest reports that Redis did not pass on.
        # A replacement carries on, so that no total falls.
        self.own: Counter[Key] = Counter(self._read(worker)[0] if slots else {})

    def share(self) -> None:
        if self._slots:
            encoded = marshal.dumps((dict(self.own), self.unheard))
            content = _HEAD.pack(len(encoded), crc32(encoded)) + encoded
            self._slots[self._worker][: len(content)] = content

    def _read(self, worker: int) -> tuple[Sums, list[Any]]:
        """There is no lock, which a killed worker might keep. A torn copy is read again."""
        slot = self._slots[worker]
        for _ in range(100):
            length, checksum = _HEAD.unpack_from(slot)
            encoded = slot[_HEAD.size : _HEAD.size + length]
            if crc32(encoded) == checksum:
                self._last_read[worker] = marshal.loads(encoded) if length else ({}, [])
                break
        return self._last_read[worker]

    def _others(self) -> list[tuple[Sums, list[Any]]]:
        return [self._read(each) for each in range(len(self._slots)) if each != self._worker]

    def summed(self) -> Counter[Key]:
        self.share()
        total = self.own.copy()
        for sums, _ in self._others():
            total.update(sums)
        return total

    def unheard_of_others(self) -> list[Any]:
        return [report for _, reports in self._others() for report in reports]
