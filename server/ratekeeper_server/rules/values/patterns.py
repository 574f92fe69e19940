"""Patterns in which * stands for any run of bytes, indexed so that their number hardly matters."""

from collections.abc import Iterator
from typing import Final, Generic, TypeVar

T = TypeVar("T")

_FEW: Final = 8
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


class _Group(Generic[T]):
    """Patterns with the same ends. Past a few, each is filed under a piece of its middle."""

    __slots__ = ("by_piece", "few")

    def __init__(self) -> None:
        self.few: list[tuple[list[bytes], T]] = []
        self.by_piece: dict[int, dict[bytes, list[tuple[list[bytes], T]]]] = {}

    def add(self, parts: list[bytes], item: T) -> None:
        middle = max(parts[1:-1], key=len, default=b"")
        if len(self.few) < _FEW or not middle:
            return self.few.append((parts, item))
        size = min(len(middle), _PIECE)
        filed = self.by_piece.setdefault(size, {})
        pieces = [middle[at : at + size] for at in range(len(middle) - size + 1)]
        rarest = min(pieces, key=lambda piece: len(filed.get(piece, ())))
        filed.setdefault(rarest, []).append((parts, item))

    def candidates(self, text: bytes) -> list[tuple[list[bytes], T]]:
        found = self.few
        for size, filed in self.by_piece.items():
            pieces = {text[at : at + size] for at in range(len(text) - size + 1)}
            found = found + [each for piece in pieces if piece in filed for each in filed[piece]]
        return found


class Patterns(Generic[T]):
    def __init__(self) -> None:
        # By the lengths of the text before the first star and after the last, then by that text.
        self._index: dict[tuple[int, int], dict[bytes, _Group[T]]] = {}

    def add(self, pattern: bytes, item: T) -> None:
        parts = pattern.split(b"*")
        by_ends = self._index.setdefault((len(parts[0]), len(parts[-1])), {})
        by_ends.setdefault(parts[0] + parts[-1], _Group()).add(parts, item)

    def matching(self, text: bytes) -> Iterator[T]:
        """The items of all patterns that match, in no particular order."""
        length = len(text)
        for (head, tail), by_ends in self._index.items():
            if head + tail <= length and (
                group := by_ends.get(text[:head] + text[length - tail :])
            ):
                for parts, item in group.candidates(text):
                    if len(parts) == 2 or matches(parts, text):
                        yield item
