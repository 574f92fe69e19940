"""Puts values into messages, whoever wrote them and however long they are."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Final

_MOST_LISTED: Final = 6


def printable(text: str) -> str:
    """Spell out characters that would be invisible, or would act on a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: object) -> str:
    text = str(text)
    return f"`{text[:60]}...`" if len(text) > 60 else f"`{text}`"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Offer the choice that a word may be a slip for, if there is one."""
    close = get_close_matches(word[:60].lower(), choices, n=1)
    return f"did you mean `{close[0]}`?" if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    return nearest(word, choices) or "use one of " + ", ".join(choices)


def listing(texts: Collection[str], separator: str = ", ") -> str:
    shown = list(texts)[:_MOST_LISTED]
    more = len(texts) - len(shown)
    return separator.join(shown) + (f" and {more:,} more" if more else "")


def text_of(value: bytes) -> str:
    return value.decode(errors="backslashreplace")
