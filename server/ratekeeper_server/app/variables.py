"""Reads environment variables as a Go program does. A bad one raises a ValueError that names it."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

_FLAGS: Final = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_SECONDS: Final = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SPAN: Final = re.compile(r"(\d+\.?\d*|\.\d+)(ns|us|µs|ms|s|m|h)")


class Variables:
    """One environment, in which an empty variable counts as unset."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment

    def text(self, name: str, default: str = "") -> str:
        return self._environment.get(name) or default

    def is_on(self, name: str) -> bool:
        return _FLAGS.get(self.text(name, "0").lower(), True)

    def flag(self, name: str, default: str = "false") -> bool:
        return _FLAGS[self.choice(name, default, *_FLAGS)]

    def choice(self, name: str, default: str, *others: str) -> str:
        value = self.text(name, default).lower()
        if value not in (default, *others):
            raise ValueError(
                f"{name} must be one of {', '.join(dict.fromkeys((default, *others)))}"
            )
        return value

    def parsed(self, parse: Callable[[str], Any], text: str, names: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{names}: {error}") from None

    def seconds(self, name: str) -> float | None:
        if not (text := self.text(name)):
            return None
        if text != "0" and _SPAN.sub("", text):
            raise ValueError(f"{name}: give a duration with its unit, such as 500ms")
        return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))

    def file(self, name: str) -> Path | None:
        if (text := self.text(name)) and not Path(text).is_file():
            raise ValueError(f"{name}: there is no file {text}")
        return Path(text) if text else None

    def pairs(self, name: str, joint: str) -> tuple[tuple[str, str], ...]:
        """Read a list such as `a=1,b=2`. As in envoyproxy/ratelimit, other items are left out."""
        parts = (each.partition(joint) for each in self.text(name).split(","))
        return tuple((key, value) for key, found, value in parts if found)
