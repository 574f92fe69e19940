"""`when` and `unless`, compiled so that a request meets only the conditions that it fulfils."""

import re
from collections.abc import Iterable
from typing import Generic, TypeAlias, TypeVar

from ratekeeper_server.rules.values import spelling
from ratekeeper_server.rules.values.addresses import Network, Networks, network
from ratekeeper_server.rules.values.attributes import CLIENT_IP, Attributes
from ratekeeper_server.rules.values.patterns import Patterns
from ratekeeper_server.text import quoted

T = TypeVar("T")

Choices: TypeAlias = frozenset[bytes | Network]
"""Values, patterns and networks, of which an attribute must match one."""
When: TypeAlias = dict[bytes, Choices]


def choices(name: bytes, texts: Iterable[str]) -> Choices:
    """An attribute's values from a rule file, spelt as requests will be. Raises ValueError."""
    if name == CLIENT_IP:
        return frozenset(map(network, texts))
    return frozenset(value for text in texts for value in _spellings(name, text))


def _spellings(name: bytes, text: str) -> list[bytes]:
    value = text.encode()
    if name in (b"method", b"host") and re.search(r"[,\s/|]", text):
        raise ValueError(f"{quoted(text)} is not one {name.decode()}; write several as [a, b]")
    if name == b"method":
        # Servers do the work of a GET for a HEAD.
        return [b"GET", b"HEAD"] if value.upper() == b"GET" else [value.upper()]
    if name == b"host":
        if not value.isascii():
            raise ValueError(f"write {quoted(text)} as browsers send it, in its xn-- form")
        return [spelling.host(value)]
    if name != b"path":
        return [value]
    if b"?" in value or b"#" in value:
        raise ValueError(f"{quoted(text)} has a query; match that with query:NAME")
    if not value.startswith((b"/", b"*")) or re.search(r"[,\s|]/", text):
        raise ValueError(f"{quoted(text)} must be one path, starting with / or *")
    if re.search(r"/(\{\w+\}|<[\w:]+>|:\w+)(/|$)", text):
        raise ValueError(f"{quoted(text)} has a route parameter; write * in its place")
    path = spelling.path_readings(value)[0]
    if value.startswith(b"*"):
        path = path.removeprefix(b"/")  # which the reading has added
    # Most servers take /login/ for /login.
    return [path] if path.endswith(b"*") else [path.rstrip(b"/"), path.rstrip(b"/") + b"/"]


class _Lookup(Generic[T]):
    """Finds the items whose choices a value is among."""

    __slots__ = ("_exact", "_networks", "_patterns")

    def __init__(self, items: Iterable[tuple[Choices, T]]) -> None:
        self._exact: dict[bytes, list[T]] = {}
        self._patterns: Patterns[T] | None = None
        networks = []
        for options, item in items:
            for option in options:
                if isinstance(option, tuple):
                    networks.append((option, item))
                elif b"*" in option:
                    self._patterns = self._patterns or Patterns()
                    self._patterns.add(option, item)
                else:
                    self._exact.setdefault(option, []).append(item)
        self._networks = Networks(networks) if networks else None

    def matching(self, value: bytes | int) -> Iterable[T]:
        if isinstance(value, int):
            return self._networks.covering(value) if self._networks else ()
        if self._patterns:
            return [*self._exact.get(value, ()), *self._patterns.matching(value)]
        return self._exact.get(value, ())


class Privilege:
    """A condition that favours a request. So every value of a repeated attribute must meet it."""

    def __init__(self, when: When) -> None:
        self.when = when
        self._lookups = [(name, _Lookup([(options, True)])) for name, options in when.items()]

    def is_met(self, attributes: Attributes) -> bool:
        for name, lookup in self._lookups:
            if name not in attributes:
                return False
            for value, _ in attributes[name]:
                if not lookup.matching(value):
                    return False
        return True


class Index(Generic[T]):
    """Items by their conditions: a tree with one attribute for each level."""

    __slots__ = ("_branches", "_items")

    def __init__(self, entries: Iterable[tuple[When, T]]) -> None:
        self._items: list[T] = []
        groups: dict[bytes, dict[Choices, list[tuple[When, T]]]] = {}
        for when, item in entries:
            if when:
                name = min(when)
                rest = {other: options for other, options in when.items() if other != name}
                groups.setdefault(name, {}).setdefault(when[name], []).append((rest, item))
            else:
                self._items.append(item)
        self._branches = {
            name: _Lookup((options, Index(below)) for options, below in by_choices.items())
            for name, by_choices in groups.items()
        }

    def matching(self, attributes: Attributes) -> list[T]:
        """The items whose conditions hold for some value of each attribute, in no fixed order."""
        if not self._branches:
            return self._items
        seen = set()
        found: list[T] = []
        waiting = [self]
        for node in waiting:
            found += node._items
            if node._branches:
                for name, values in attributes.items():
                    if lookup := node._branches.get(name):
                        for value, _ in values:
                            for child in lookup.matching(value):
                                if child not in seen:
                                    seen.add(child)
                                    waiting.append(child)
        return found
