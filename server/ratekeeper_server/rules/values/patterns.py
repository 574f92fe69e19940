"""Patterns in which * stands for any run of bytes, indexed so that their number hardly matters."""

from bisect import bisect_right
from typing import Final

_FEW: Final = 3
_PIECE: Final = 6


def matches(parts: list[bytes], text: bytes) -> bool:
    """Match a pattern that was split at its stars. Unlike a regex, this never backtracks."""
    start, end = len(parts[0]), len(text) - len(parts[-1])
    if start > end or not text.startswith(parts[0]) or not text.endswith(parts[-1]):
        return False
    for part in parts[1:-1]:
        start = text.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


type _Entry[T] = tuple[list[bytes], T]


class _Group[T]:
    """Patterns with the same ends. Past a few, each is filed under a rare part of its middle.

    That is a segment between two slashes if one will do, since those are quick to find in a text.
    """

    __slots__ = ("by_piece", "by_segment", "few")

    def __init__(self) -> None:
        self.few: list[_Entry[T]] = []
        self.by_segment: dict[bytes, list[_Entry[T]]] = {}
        self.by_piece: dict[int, dict[bytes, list[_Entry[T]]]] = {}  # The key is their length.

    def add(self, parts: list[bytes], item: T) -> None:
        middles = list(filter(None, parts[1:-1]))
        if len(self.few) < _FEW or not middles:
            return self.few.append((parts, item))
        segments = [each for middle in middles for each in middle.split(b"/")[1:-1]]
        segment = min(segments, key=self._filed_under_segment, default=None)
        pieces = [
            middle[at : at + _PIECE]
            for middle in middles
            for at in range(max(len(middle) - _PIECE, 0) + 1)
        ]
        piece = min(pieces, key=self._filed_under_piece)
        if segment is None or (
            self._filed_under_segment(segment) >= self._filed_under_piece(piece) + _FEW
        ):
            self.by_piece.setdefault(len(piece), {}).setdefault(piece, []).append((parts, item))
        else:
            self.by_segment.setdefault(segment, []).append((parts, item))

    def _filed_under_segment(self, segment: bytes) -> int:
        return len(self.by_segment.get(segment, ()))

    def _filed_under_piece(self, piece: bytes) -> int:
        return len(self.by_piece.get(len(piece), {}).get(piece, ()))

    def candidates(self, text: bytes) -> list[_Entry[T]]:
        found = self.few.copy()
        if self.by_segment:
            for segment in self.by_segment.keys() & text.split(b"/"):
                found += self.by_segment[segment]
        for size, filed in self.by_piece.items():
            for piece in filed.keys() & [
                text[at : at + size] for at in range(len(text) - size + 1)
            ]:
                found += filed[piece]
        return found


type _Prefix[T] = tuple[bytes, list[T], _Prefix[T] | None]
"""A prefix has its text, its items, and the longest other prefix with which it starts."""


class _Prefixes[T]:
    """The patterns whose only star is at their end.

    In alphabetical order, each prefix of a text is also one of the last prefix before that text.
    """

    __slots__ = ("_entries", "_texts")

    def __init__(self, items: dict[bytes, list[T]]) -> None:
        self._texts = sorted(items)
        self._entries: list[_Prefix[T] | None] = [None]
        for text in self._texts:
            shorter = self._entries[-1]
            while shorter and not text.startswith(shorter[0]):
                shorter = shorter[2]
            self._entries.append((text, items[text], shorter))

    def matching(self, text: bytes) -> list[T]:
        found: list[T] = []
        entry = self._entries[bisect_right(self._texts, text)]
        while entry:
            prefix, items, entry = entry
            if text.startswith(prefix):
                found += items
        return found


class Patterns[T]:
    """Finds the items of the patterns that a text matches."""

    def __init__(self) -> None:
        self._by_prefix: dict[bytes, list[T]] = {}
        self._prefixes: _Prefixes[T] | None = None  # The first search after an `add` makes these.
        # The rest are by the lengths of the texts before the first star and after the last, and
        # then by those texts.
        self._groups: dict[tuple[int, int], dict[bytes, _Group[T]]] = {}

    def add(self, pattern: bytes, item: T) -> None:
        parts = pattern.split(b"*")
        head, tail = parts[0], parts[-1]
        if len(parts) == 2 and not tail:
            self._by_prefix.setdefault(head, []).append(item)
            self._prefixes = None
        else:
            by_ends = self._groups.setdefault((len(head), len(tail)), {})
            by_ends.setdefault(head + tail, _Group()).add(parts, item)

    def matching(self, text: bytes) -> list[T]:
        """Return the items of all patterns that match, in no particular order."""
        if self._prefixes is None:
            self._prefixes = _Prefixes(self._by_prefix)
        found = self._prefixes.matching(text)
        if self._groups:
            length = len(text)
            for (head, tail), by_ends in self._groups.items():
                if head + tail <= length and (
                    group := by_ends.get(text[:head] + text[length - tail :])
                ):
                    found += [
                        item for parts, item in group.candidates(text) if matches(parts, text)
                    ]
        return found
