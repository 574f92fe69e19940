"""Handles the functions that an application gives us, which may be `async def`."""

from collections.abc import Awaitable
from inspect import iscoroutinefunction
from typing import Any

from ratekeeper._types import Attributes

type Given = Attributes | Awaitable[Attributes]
"""An `attributes` function returns this, where it may be `async def`."""


async def resolved(given: Any) -> Attributes:
    """Return what an `attributes` function has given, once it is there."""
    attributes: Attributes = await given if hasattr(given, "__await__") else given
    return attributes


def refuse_async(function: object, role: str) -> None:
    """Raise at start-up for a function whose result nothing would await."""
    if callable(function) and any(map(iscoroutinefunction, (function, type(function).__call__))):
        raise TypeError(f"{role} must be a plain function, not `async def`")
