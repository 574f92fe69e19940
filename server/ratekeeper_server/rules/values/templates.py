"""Paths in which `{name}` stands for one segment, and gives the attribute `param:name`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from ratekeeper_server.rules.values.patterns import Patterns, matches
from ratekeeper_server.text import quoted, text_of

PARAM: Final = b"param:"
_PARAMETER: Final = re.compile(rb"\{([\w-]+)\}")


@dataclass(frozen=True, slots=True)
class Template:
    """A path with parameters, which all come before any `*`."""

    text: bytes
    segments: tuple[bytes | None, ...]  # These come before the first `*`. A parameter is None.
    tail: tuple[bytes, ...]  # This is the rest, split at its stars.
    parameters: tuple[tuple[int, bytes], ...]  # Each has its segment's position, and its attribute.

    def fits(self, path: bytes) -> bool:
        count = len(self.segments)
        found = path.split(b"/", count) if self.tail else path.rstrip(b"/").split(b"/")
        if len(found) != count + bool(self.tail):
            return False
        for own, given in zip(self.segments, found, strict=False):
            if not given if own is None else own != given:
                return False
        return not self.tail or matches(list(self.tail), found[-1])

    def respelt(self, respell: Callable[[bytes], bytes]) -> Template:
        segments = tuple(each and respell(each) for each in self.segments)
        return replace(self, segments=segments, tail=tuple(map(respell, self.tail)))

    def own_name(self, attribute: bytes) -> bytes:
        """Return a name for a parameter of this path, apart from other paths' of the same name."""
        return attribute + b"\0" + self.text


def template(path: bytes) -> Template | None:
    """Return None if the path has no parameter. Raises ValueError."""
    segments = (path if b"*" in path else path.rstrip(b"/")).split(b"/")
    found = {
        at: name[1] for at, each in enumerate(segments) if (name := _PARAMETER.fullmatch(each))
    }
    if not found:
        return None
    count = next((at for at, each in enumerate(segments) if b"*" in each), len(segments))
    if max(found) > count:
        raise ValueError(f"in {quoted(text_of(path))}, each {{name}} must come before any *")
    if len(set(found.values())) < len(found):
        raise ValueError(f"{quoted(text_of(path))} has two parameters with the same name")
    return Template(
        b"/".join(segments),
        tuple(None if at in found else each for at, each in enumerate(segments[:count])),
        tuple(b"/".join(segments[count:]).split(b"*")) if count < len(segments) else (),
        tuple((at, PARAM + name) for at, name in found.items()),
    )


def shared_name(name: bytes) -> bytes:
    """Undo `Template.own_name`. Any other name stays as it is."""
    return name.partition(b"\0")[0]


class Templates[T]:
    """Finds the items of the templates that a path fits."""

    def __init__(self) -> None:
        self._entries: list[tuple[Template, T]] = []
        self._patterns = Patterns[int]()

    def add(self, shape: Template, item: T) -> None:
        start = b"/".join(b"*" if each is None else each for each in shape.segments)
        for ending in [b"/" + b"*".join(shape.tail)] if shape.tail else [b"", b"/"]:
            self._patterns.add(start + ending, len(self._entries))
        self._entries.append((shape, item))

    def matching(self, path: bytes) -> list[T]:
        candidates = [self._entries[number] for number in set(self._patterns.matching(path))]
        return [item for shape, item in candidates if shape.fits(path)]
