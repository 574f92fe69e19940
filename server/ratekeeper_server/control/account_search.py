"""Tells which stored accounts a search means."""

import re
from contextlib import suppress

from ratekeeper_server.control.account_reader import AccountReaders
from ratekeeper_server.limiter.account_record import Account


class AccountSearch:
    """Finds the accounts that have each of some words, in any case. No words find them all."""

    def __init__(self, text: str) -> None:
        self._text = text.strip()
        self._words = text.lower().split()
        self._pieces = re.findall(rb"[a-z0-9]+", text.lower().encode(errors="replace"))

    def may_find(self, record: bytes) -> bool:
        """Rule most records out without reading them, which would take ten times as long."""
        lowered = record.lower()
        return all(piece in lowered for piece in self._pieces)

    def finds(self, account: Account) -> bool:
        pairs = [f"{name}={value}" for name, value in account.attributes.items()]
        text = " ".join([account.domain, account.caller, *pairs]).lower()
        return all(word in text for word in self._words)

    def ids_as_key(self, readers: AccountReaders, keys: dict[str, str]) -> list[bytes]:
        """Return the ids that the text has as a whole key, since no record holds its key.

        `keys` has the `by` of each domain, which the text may start with.
        """
        ids = []
        for domain, by in keys.items() if self._text else ():
            name, _, value = self._text.partition("=")
            key = value if name.lower() == by.lower() else self._text
            with suppress(ValueError):  # The text need not be a key at all.
                reader = readers.of(domain)
                ids.append(reader.id_of(reader.only_value([(by, key)])).encode())
        return ids
