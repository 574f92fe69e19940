"""Judges how well a URL fits a FastAPI route, of whose path only an end is known.

A route's name lacks the application's root path, and often its mounts' and routers' prefixes. So
the two are compared from the right.
"""

import glob
import re
from fnmatch import fnmatchcase
from typing import Final, NamedTuple
from urllib.parse import unquote, urlsplit

_PARAMETER: Final = re.compile(r"\{[^{}]*\}")


class Fit(NamedTuple):
    """The greater of two fits is the likelier route."""

    fixed_segments: int
    is_whole: bool  # Neither path has segments that the other lacks.


def fit_of(url: str, template: str) -> Fit | None:
    """Return how a URL or its path fits a route's template, or None if it does not."""
    if not url.startswith(("/", "http://", "https://")):
        return None
    path = urlsplit(url).path or "/"
    if template == "/" and not path.endswith("/"):
        return None
    given, wanted = _segments(unquote(path)), _segments(template)
    # A last parameter of the type `path` takes any number of segments.
    ends = range(1, len(given) + 1) if template.endswith(":path}") else [len(given)]
    return max(filter(None, (_fit(given[:end], wanted) for end in ends)), default=None)


def _segments(path: str) -> list[str]:
    return [each for each in path.split("/") if each]


def _fit(given: list[str], wanted: list[str]) -> Fit | None:
    fixed = 0
    for segment, pattern in zip(reversed(given), reversed(wanted), strict=False):
        texts = _PARAMETER.split(pattern)
        if not fnmatchcase(segment, "*".join(map(glob.escape, texts))):
            return None
        fixed += any(texts)
    if len(given) < len(wanted) and not fixed:
        return None
    return Fit(fixed, len(given) == len(wanted))
