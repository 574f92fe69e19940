"""What a rule file says about its domain's accounts."""

from dataclasses import dataclass
from typing import Final

from ratekeeper_server.rules.files.quantities import day_of_month
from ratekeeper_server.rules.values.attributes import (
    AttributeReader,
    Pair,
    Pairs,
    attribute_name,
    comes_from_end_user,
)
from ratekeeper_server.text import quoted, text_of

MAX_ATTRIBUTES: Final = 32
MAX_BYTES: Final = 2000  # An account's names and values have this many together.


@dataclass(frozen=True)
class AccountRules:
    """Says whose account a request has, and what an account may hold."""

    by: bytes  # This attribute names the caller.
    scope: bytes  # It tells these accounts from those of another domain or another `by`.
    day_attributes: frozenset[bytes]  # Some limit's month `starts` on each of these.
    reader: AttributeReader

    def caller(self, value: bytes) -> bytes:
        """Return a value of `by` as the rules spell it. Raises ValueError."""
        found = self.reader.values(self.by, value)
        callers = {bucket for name, _, bucket in found if name == self.by}
        if len(callers) != 1 or not value.strip():
            raise ValueError(f"an account needs one value of {text_of(self.by)}, with no comma")
        return callers.pop()

    def checked(self, pairs: Pairs) -> tuple[Pair, ...]:
        """Return attributes as an account keeps them. Raises ValueError."""
        found: dict[bytes, bytes] = {}
        for given, value in pairs:
            name = attribute_name(text_of(given))
            shown = quoted(text_of(name))
            if comes_from_end_user(name):
                raise ValueError(f"an end user could send {shown}; use a plain name, such as plan")
            if name == self.by or name in found:
                raise ValueError(f"{shown} is given twice")
            if name in self.day_attributes:
                try:
                    day_of_month(text_of(value))
                except ValueError as error:
                    raise ValueError(f"{shown}: {error}") from None
            found[name] = value
        if len(found) > MAX_ATTRIBUTES or sum(map(len, (*found, *found.values()))) > MAX_BYTES:
            raise ValueError(
                f"an account holds {MAX_ATTRIBUTES} attributes and {MAX_BYTES:,} bytes at most"
            )
        return tuple(sorted(found.items()))
