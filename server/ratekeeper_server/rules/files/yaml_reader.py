"""YAML as a tree that keeps line numbers, and keeps scalars as they were typed.

A plain loader would turn the values `007` and `no` into 7 and False, and has no bound on nesting
or on what aliases expand to. So the tree is built here, from libyaml's events.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import isfinite
from typing import Any, Final

import yaml

from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.text import quoted

MAX_DEPTH: Final = 64
MAX_VALUES: Final = 1_000_000  # This bounds a file's values once its aliases are expanded.
_NULLS: Final = {"", "~", "null", "Null", "NULL"}


class Plain(str):
    """A scalar that was not quoted."""

    __slots__ = ()


class Map(dict[str, Any]):
    """A YAML mapping that knows the line of each key."""

    __slots__ = ("line", "lines")
    line: int
    lines: dict[str, int]


class Items(list[Any]):
    """A YAML list that knows the line of each item."""

    __slots__ = ("line", "lines")
    line: int
    lines: list[int]


def read_documents(file: str, content: bytes, warnings: list[Problem]) -> list[Any]:
    """Return the documents of a file, without the empty ones. Raises RulesError."""
    reader = _Reader(file, yaml.parse(content, yaml.CSafeLoader), warnings)
    try:
        return [document for document in reader.documents() if document is not None]
    except yaml.MarkedYAMLError as error:
        raise RulesError(_explain(file, content, error)) from None
    except UnicodeDecodeError:
        raise RulesError(Problem(file, 0, "a tag has an escape that is not UTF-8")) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise RulesError(Problem(file, line, f"{error.reason}; save the file as UTF-8")) from None


def with_types(value: Any) -> Any:
    """Return a value with YAML's numbers and booleans, which only `metadata` keeps."""
    if isinstance(value, dict):
        return {key: with_types(each) for key, each in value.items()}
    if isinstance(value, list):
        return [with_types(each) for each in value]
    if isinstance(value, Plain) and len(value) < 80 and ":" not in value:
        with suppress(ValueError, yaml.YAMLError):
            typed = yaml.load(str(value), yaml.CSafeLoader)
            if isinstance(typed, int | float) and isfinite(typed):
                return typed
    return None if value is None else str(value)


def _explain(file: str, content: bytes, error: yaml.MarkedYAMLError) -> Problem:
    line = error.problem_mark.line if error.problem_mark else 0
    text = b"".join(content.splitlines()[line : line + 1])
    message = f"not valid YAML: {error.problem}"
    if error.context_mark and error.context_mark.line != line:
        message += f" ({error.context}, from line {error.context_mark.line + 1})"
    if b"\t" in text:
        message += "; use spaces, not tabs"
    elif text.startswith(b"```"):
        message += "; remove the Markdown fence"
    elif "\N{NO-BREAK SPACE}".encode() in content:
        message += "; the file has no-break spaces, which YAML does not take for spaces"
    elif "alias" in (error.context or ""):
        message += "; put a value that starts with * in quotes"
    return Problem(file, line + 1, message)


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 0


class _Reader:
    def __init__(self, file: str, events: Iterator[yaml.Event], warnings: list[Problem]) -> None:
        self._file = file
        self._events = events
        self._warnings = warnings
        # Each anchor has its value, and that value's size and height.
        self._anchors: dict[str | None, tuple[Any, int, int]] = {}
        self._values = 0
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _error(self, line: int, message: str) -> RulesError:
        return RulesError(Problem(self._file, line, message))

    def _count(self, event: yaml.Event, values: int, depth: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, depth)
        if self._values > MAX_VALUES:
            raise self._error(_line(event), f"more than {MAX_VALUES:,} values, aliases expanded")
        if depth > MAX_DEPTH:
            raise self._error(_line(event), f"nested more than {MAX_DEPTH} levels deep")

    def _value(self, event: Any, depth: int) -> Any:
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    _line(event),
                    f"no anchor {quoted(event.anchor)} comes before this; "
                    "put a value that starts with * in quotes",
                )
            value, size, height = self._anchors[event.anchor]
            self._count(event, size, depth + height)
            return value
        values, deepest = self._values, self._deepest
        self._deepest = depth
        self._count(event, 1, depth)
        if not isinstance(event, yaml.ScalarEvent):
            read = self._map if isinstance(event, yaml.MappingStartEvent) else self._items
            value = read(event, depth + 1)
        elif event.implicit[0]:
            value = None if event.value in _NULLS else Plain(event.value)
        elif event.tag and event.tag.startswith("!") and event.tag != "!":
            message = (
                f"{quoted(event.tag)} is a YAML tag; put it in quotes, or use `unless` for not"
            )
            raise self._error(_line(event), message)
        else:
            value = event.value
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._deepest - depth
        self._deepest = max(self._deepest, deepest)
        return value

    def _items(self, start: yaml.Event, depth: int) -> Items:
        items = Items()
        items.line, items.lines = _line(start), []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.lines.append(_line(event))
            items.append(self._value(event, depth))
        return items

    def _map(self, start: yaml.Event, depth: int) -> Map:
        fields = Map()
        fields.line, fields.lines = _line(start), {}
        merged: list[Map] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = _line(event)
            key = self._value(event, depth)
            value = self._value(next(self._events), depth)
            if not isinstance(key, str):
                raise self._error(line, "a key must be text")
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(each, Map) for each in merged):
                    raise self._error(line, "`<<` takes an alias of a mapping, or a list of them")
                continue
            if key in fields:
                message = f"{quoted(key)} is already set on line {fields.lines[key]}"
                self._warnings.append(Problem(self._file, line, message))
                if isinstance(value, Map) and isinstance(fields[key], Map):
                    # Go's YAML reader merges them in this way too.
                    value = _merge(line, [value, fields[key]])
            fields[str(key)], fields.lines[str(key)] = value, line
        return _merge(fields.line, [fields, *merged]) if merged else fields


def _merge(line: int, sources: list[Map]) -> Map:
    """Merge mappings, of which the first that has a key wins."""
    fields = Map()
    fields.line, fields.lines = line, {}
    for source in sources:
        for key in source:
            fields.setdefault(key, source[key])
            fields.lines.setdefault(key, source.lines[key])
    return fields
