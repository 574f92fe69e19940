"""What is wrong with a rule file, and where."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Final

_MAX_SHOWN: Final = 20


@dataclass(frozen=True, order=True)
class Problem:
    file: str
    line: int  # 0 for the file as a whole
    message: str

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}" if self.line else self.file
        return printable(f"{text}: {self.message}")


class RulesError(Exception):
    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(set(problems))
        lines = [str(problem) for problem in self.problems[:_MAX_SHOWN]]
        if hidden := len(self.problems) - len(lines):
            lines.append(f"and {hidden} more")
        super().__init__("\n".join(lines))


def printable(text: str) -> str:
    """Spell out characters that would be invisible, or would act on a terminal or a log."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: object) -> str:
    text = str(text)
    return f"`{text[:60]}...`" if len(text) > 60 else f"`{text}`"


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := get_close_matches(word[:60].lower(), choices, n=1):
        return f"did you mean `{close[0]}`?"
    return "use one of " + ", ".join(choices)
