"""Says on standard error how far a long command has come."""

import sys
from time import monotonic

import click


class Progress:
    """A terminal gets one line that changes. Anything else gets a new line now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._interval = 0.2 if self._is_terminal else 5
        self._due = monotonic() + self._interval

    def show(self, text: str) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + self._interval
            click.echo(f"\r{text}\x1b[K" if self._is_terminal else f"{text}\n", err=True, nl=False)

    def close(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)
