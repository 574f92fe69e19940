"""Patterns in which * stands for any run of bytes, indexed so that their number hardly matters."""

from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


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


class Patterns(Generic[T]):
    def __init__(self) -> None:
        # By the lengths of the text before the first star and after the last, then by that text.
        self._index: dict[tuple[int, int], dict[bytes, list[tuple[list[bytes], T]]]] = {}

    def add(self, pattern: bytes, item: T) -> None:
        parts = pattern.split(b"*")
        by_ends = self._index.setdefault((len(parts[0]), len(parts[-1])), {})
        by_ends.setdefault(parts[0] + parts[-1], []).append((parts, item))

    def matching(self, text: bytes) -> Iterator[T]:
        """The items of all patterns that match, in no particular order."""
        length = len(text)
        for (head, tail), by_ends in self._index.items():
            if head + tail <= length:
                for parts, item in by_ends.get(text[:head] + text[length - tail :], ()):
                    if len(parts) == 2 or matches(parts, text):
                        yield item
