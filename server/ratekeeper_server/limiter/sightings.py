"""Notes which inline limits requests have brought, so that operators can be told of them."""

from typing import Final

from ratekeeper_server.rules.inline import Use

MOST_WAITING: Final = 1000  # This bounds the first sightings, and apart from them the repeats.
_MOST_KNOWN: Final = 4096
_MOST_NAMES: Final = 16
_LONGEST_NAMES: Final = 400


class Sightings:
    """Keeps each use's first and second request. Later ones cost one look in a dictionary.

    A second request tells a real limit from a flood of generated names, which mostly come once.
    """

    def __init__(self) -> None:
        self._counts: dict[Use, int] = {}
        self._waiting: tuple[list[Use], list[Use]] = [], []

    def note(self, use: Use) -> None:
        count = self._counts.get(use, 0)
        if count > 1 or len(self._waiting[count]) >= MOST_WAITING or not _is_listable(use):
            return
        if len(self._counts) >= _MOST_KNOWN:
            self.forget()
        self._counts[use] = count + 1
        self._waiting[count].append(use)

    def forget(self) -> None:
        """Note each use again with its next request."""
        self._counts.clear()

    def peek(self, most: int) -> tuple[list[Use], list[Use]]:
        """Return the earliest first sightings and repeats. They wait until they are dropped."""
        firsts, repeats = self._waiting
        return firsts[:most], repeats[:most]

    def drop(self, firsts: int, repeats: int) -> None:
        del self._waiting[0][:firsts], self._waiting[1][:repeats]


def _is_listable(use: Use) -> bool:
    """Return false for a use that is too long, and for the clients' probe, which has no domain."""
    if not use.limit.domain and use.limit.name == "probe":
        return False
    return len(use.names) <= _MOST_NAMES and sum(map(len, use.names)) <= _LONGEST_NAMES
