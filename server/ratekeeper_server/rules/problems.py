"""What is wrong with a rule file, and where."""

from dataclasses import dataclass
from typing import Final

from ratekeeper_server.text import printable

_MAX_SHOWN: Final = 20


@dataclass(frozen=True, order=True)
class Problem:
    """Something that is wrong or doubtful at one line of a file."""

    file: str
    line: int  # This is 0 for the file as a whole.
    message: str

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}" if self.line else self.file
        return printable(f"{text}: {self.message}")


class RulesError(Exception):
    """The rules cannot be used, because of these problems."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = sorted(set(problems))
        lines = [str(problem) for problem in self.problems[:_MAX_SHOWN]]
        if hidden := len(self.problems) - len(lines):
            lines.append(f"and {hidden} more")
        super().__init__("\n".join(lines))
