"""Running totals, summed over workers through shared memory."""

import marshal
import mmap
import struct
from collections import Counter
from typing import Any, Final, TypeAlias
from zlib import crc32

Key: TypeAlias = tuple[Any, ...]
"""("event", kind), ("limit", domain, label, column), or (histogram, a bucket's index or "sum")."""
Sums: TypeAlias = dict[Key, float]

RESULTS: Final = "allowed", "near_limit", "refused", "shadow_refused", "refused_by_other"
"""What a limit may say of a request, as the metrics name it."""
EXTRA_HITS: Final = "extra_within", "extra_near", "extra_over"
"""Cost beyond 1 for each request, in the order of the tally's `hits`."""

_ROOM: Final = 64 << 20  # for each worker; only what is written takes memory
_HEAD: Final = struct.Struct("<II")  # length, checksum


def new_slots(workers: int) -> list[mmap.mmap]:
    return [mmap.mmap(-1, _ROOM) for _ in range(workers)] if workers > 1 else []


class Totals:
    """Keeps one worker's totals, and adds up those of all."""

    def __init__(self, slots: list[mmap.mmap], worker: int) -> None:
        self._slots, self._worker = slots, worker
        self._last_read: list[Sums] = [{} for _ in slots]
        # A replacement carries on, so that no total falls.
        self.own: Counter[Key] = Counter(self._read(worker) if slots else {})

    def share(self) -> None:
        if self._slots:
            encoded = marshal.dumps(dict(self.own))
            content = _HEAD.pack(len(encoded), crc32(encoded)) + encoded
            self._slots[self._worker][: len(content)] = content

    def _read(self, worker: int) -> Sums:
        """There is no lock, which a killed worker might keep. A torn copy is read again."""
        slot = self._slots[worker]
        for _ in range(100):
            length, checksum = _HEAD.unpack_from(slot)
            encoded = slot[_HEAD.size : _HEAD.size + length]
            if crc32(encoded) == checksum:
                self._last_read[worker] = marshal.loads(encoded) if length else {}
                break
        return self._last_read[worker]

    def summed(self) -> Counter[Key]:
        self.share()
        total = self.own.copy()
        for worker in range(len(self._slots)):
            if worker != self._worker:
                total.update(self._read(worker))
        return total
