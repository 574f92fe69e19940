"""Finds an account's buckets although its caller's value is not stored.

A limit may be `per` that value, or test it in a condition. For each such limit the account keeps
the hashed subject, under a stamp of all else that went into it. If the rules change, or the limit
is reset for everyone, the stamp no longer fits, and the bucket is unknown rather than wrong.
"""

from typing import Final
from zlib import crc32

from ratekeeper_server.charges import by_hash
from ratekeeper_server.control.account_reader import AccountReader, Entry
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.matching.list_rules import ListRule
from ratekeeper_server.rules.matching.matcher import SameAccount
from ratekeeper_server.rules.values.attributes import Pair

_STAND_IN: Final = b"Anyone"  # Its capital letter lets a stamp notice `ignore_case`.
_HASHED_SIZE: Final = 32


class KeyBuckets:
    """Makes and reads the `subjects` of one domain's accounts, for one request."""

    def __init__(self, reader: AccountReader, overrides: OverrideTable) -> None:
        self._domain, self._by, self._overrides = reader.domain, reader.rules.by, overrides
        self._stamps: dict[tuple[ListRule, tuple[Pair, ...]], str | None] = {}
        # Each rule that reads the value has its conditions here, if they test it too.
        self._keyed = {
            rule: _conditions(rule, self._by)
            for rule in self._domain.rules
            if rule.per and (self._by in rule.per or _conditions(rule, self._by))
        }

    def _hashed(self, limit: Limit, subject: bytes) -> bytes:
        return self._overrides.hashed(self._overrides.since_reset(limit), subject)

    def _subject(self, rule: ListRule, caller: bytes, stored: dict[bytes, bytes]) -> bytes | None:
        """Return None if the rule is also `per` something that only a request has."""
        columns = [[caller if name == self._by else stored.get(name, b"")] for name in rule.per]
        return None if [b""] in columns else rule.subjects(columns)[0]

    def _stamp(self, rule: ListRule, pairs: tuple[Pair, ...]) -> str | None:
        # Most accounts agree in the attributes that matter here, of which there are often none.
        relevant = pairs if self._keyed[rule] else tuple([p for p in pairs if p[0] in rule.per])
        if (key := (rule, relevant)) not in self._stamps:
            self._stamps[key] = self._new_stamp(*key)
        return self._stamps[key]

    def _new_stamp(self, rule: ListRule, pairs: tuple[Pair, ...]) -> str | None:
        if not (subject := self._subject(rule, _STAND_IN, dict(pairs))):
            return None
        if conditions := self._keyed[rule]:
            subject += conditions + repr(pairs).encode()
        return f"{crc32(self._hashed(rule.limit, subject)):08x}"

    def to_store(self, entry: Entry) -> dict[str, str]:
        """Return an account's `subjects`. An empty one says that its limit does not apply."""
        subjects = {}
        for rule, conditions in self._keyed.items():
            if not (stamp := self._stamp(rule, entry.pairs)):
                continue
            subjects[stamp] = ""
            if conditions:
                asked = [(self._by, entry.value)], rule.limit.name, SameAccount(entry.pairs)
                for limit, own in self._domain.owned_by(*asked):
                    subjects[stamp] = (self._hashed(limit, own) + limit.reference).hex()
            elif subject := self._subject(rule, entry.caller, dict(entry.pairs)):
                subjects[stamp] = self._hashed(rule.limit, subject).hex()
        return subjects

    def of(
        self, pairs: tuple[Pair, ...], subjects: dict[str, str], name: str | None
    ) -> list[tuple[Limit, bytes | None]]:
        """Return an account's buckets, in all limits or one. An unknown one has no subject."""
        owned = self._domain.owned_by([(self._by, _STAND_IN)], name, SameAccount(pairs))
        found: dict[str, tuple[Limit, bytes | None]] = {each[0].name: each for each in owned}
        for rule, conditions in self._keyed.items():
            own = rule.limit.name
            applies = name in (None, own) if conditions else own in found
            if not (applies and (stamp := self._stamp(rule, pairs))):
                continue
            limit = rule.limit if conditions else found[own][0]
            if stamp not in subjects:
                found[own] = limit, None
            elif stored := bytes.fromhex(subjects[stamp]):
                if reference := stored[_HASHED_SIZE:]:
                    limit = rule.by_reference(reference)
                found[own] = by_hash(limit), stored[:_HASHED_SIZE]
            else:
                found.pop(own, None)
        return list(found.values())


def _conditions(rule: ListRule, by: bytes) -> bytes:
    """Return a rule's conditions in one spelling, or nothing if none of them tests `by`."""
    conditions = [rule.when, *rule.cases]
    if not any(by in each for each in conditions):
        return b""
    spelt = [sorted((name, sorted(map(repr, each[name]))) for name in each) for each in conditions]
    return repr((spelt, rule.starts)).encode()
