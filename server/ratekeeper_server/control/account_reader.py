"""Checks what an operator says of an account against its domain's rules."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Final, NamedTuple
from unicodedata import normalize

from pydantic import BaseModel, ConfigDict, Field

from ratekeeper_server.control.callers import Attributes, NotFound, raw_pair
from ratekeeper_server.control.shared_months import SharedMonths
from ratekeeper_server.limiter.account_record import Account, AccountIds, new_record
from ratekeeper_server.model import Algorithm, Limit
from ratekeeper_server.rules.loader import Rules
from ratekeeper_server.rules.matching.account_rules import MAX_BYTES, AccountRules
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.values.attributes import Pair, comes_from_end_user
from ratekeeper_server.rules.values.loose_names import folded, is_key_name
from ratekeeper_server.rules.wording.masking import mask_in, value_label
from ratekeeper_server.text import quoted, text_of

_CONTROL: Final = re.compile(rb"[\x00-\x1f\x7f]")


class GivenAccount(BaseModel):
    """An account as an operator gives it. One of the attributes is the domain's `by`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    domain: str
    attributes: Annotated[Attributes, Field(max_length=256)]


class Entry(NamedTuple):
    """An account whose caller's value is still at hand."""

    id: str
    value: bytes  # This is the value as it was given.
    caller: bytes  # This is the value in its one spelling.
    pairs: tuple[Pair, ...]


def key_names(rules: Rules) -> dict[str, str]:
    """Return the `by` of each domain that has accounts."""
    return {
        name.decode(): domain.accounts.by.decode()
        for name, domain in rules.domains.items()
        if isinstance(domain, LimitList) and domain.accounts
    }


class AccountReader:
    """Reads the accounts of one domain. Its methods raise ValueError."""

    def __init__(
        self, name: str, domain: LimitList, rules: AccountRules, secret: bytes, mask_key: bytes
    ) -> None:
        self.name, self.domain, self.rules = name, domain, rules
        self._mask_key, self._ids = mask_key, AccountIds(secret)
        self.scope = self._ids.scope_mark(rules.scope)
        self.shared_months = SharedMonths(name, domain.rules, rules.by)
        self._by = rules.by.decode()
        self._read_names = {each.decode() for rule in domain.rules for each in rule.names}
        self._spellings = {folded(each): each for each in sorted(self._read_names)}
        self._names: dict[str, str] = {}
        self._sound: set[tuple[bytes, ...]] = set()
        # Callers are masked by way of a limit that is `per` them, so that the log's names match.
        self._mask = Limit(counter=b"", algorithm=Algorithm.ban, size=0, per=(rules.by,))

    def _name(self, text: str) -> str:
        """Return the attribute that a name means. A sheet's `Billing Day` is `billing_day`."""
        name = text.strip()
        if is_key_name(name, self._by):
            name = self._by
        elif name not in self._read_names:
            name = self._spellings.get(folded(name)) or "_".join(name.split())
        self._names[text] = name
        return name

    def split(self, attributes: Iterable[tuple[str, str]]) -> tuple[bytes, dict[str, str]]:
        """Return the caller's value, and the other attributes."""
        value, others = self.split_as_given(attributes)
        return raw_pair(self._by, value)[1], others

    def split_as_given(self, attributes: Iterable[tuple[str, str]]) -> tuple[str, dict[str, str]]:
        """Return the caller's value or its mask, and the other attributes."""
        named: dict[str, str] = {}
        for text, value in attributes:
            if (name := self._names.get(text) or self._name(text)) in named:
                raise ValueError(f"{quoted(name)} is given twice")
            named[name] = value
        if not (value := named.pop(self._by, "")):
            raise ValueError(f"give the caller's {self._by}, by which {self.name} has its accounts")
        return value, named

    def only_value(self, attributes: Iterable[tuple[str, str]]) -> bytes:
        """Return the caller's value, where it stands for its whole account."""
        value, others = self.split(attributes)
        if others:
            raise ValueError(f"this is about a whole account, so give only its {self._by}")
        return value

    def only_mask(self, attributes: Sequence[tuple[str, str]]) -> str | None:
        """Return the mask, if the attributes are just a masked value of the accounts' `by`."""
        is_key = len(attributes) == 1 and is_key_name(attributes[0][0], self._by)
        return mask_in(attributes[0][1]) if is_key else None

    def id_of(self, value: bytes) -> str:
        return self._ids.digest(self.rules.scope, self.rules.caller(value)).hex()

    def checked(self, attributes: Mapping[str, str]) -> tuple[Pair, ...]:
        """Return the attributes as they are stored. An empty one is left out."""
        pairs: list[Pair] = []
        kind: list[bytes] = []
        size, days = 0, self.rules.day_attributes
        try:
            for given, text in sorted(attributes.items()):
                if text:
                    name, value = given.encode(), text.encode()
                    if name in days:  # Tools write the days as 17.0 if their column has gaps.
                        value = value.removesuffix(b".0")
                        kind.append(value)
                    kind.append(name)
                    pairs.append((name, value))
                    size += len(name) + len(value)
        except UnicodeEncodeError:
            raise ValueError("an account's attributes must be UTF-8") from None
        if not pairs:
            raise ValueError(f"an account needs an attribute besides {self._by}, such as plan=pro")
        # The accounts of an import have the same names and few days, which need only one check.
        found = tuple(pairs)
        if size <= MAX_BYTES and tuple(kind) in self._sound:
            return found
        if (checked := self.rules.checked(pairs)) == found:
            self._sound.add(tuple(kind))
        return checked

    def entry(self, value: bytes, attributes: Mapping[str, str]) -> Entry:
        caller = self.rules.caller(value)
        if _CONTROL.search(caller):
            raise ValueError(f"the caller's {self._by} has a line break or a control character")
        account_id = self._ids.digest(self.rules.scope, caller).hex()
        return Entry(account_id, value, caller, self.checked(attributes))

    def record(self, entry: Entry, subjects: dict[str, str]) -> bytes:
        caller = value_label(self._mask, self.rules.by, entry.caller, self._mask_key)
        return new_record(entry.id, self.name, self.scope, caller, entry.pairs, subjects)

    def warnings(self, pairs: Collection[Pair]) -> set[str]:
        """Word what may be misspelt: a name that no rule reads, or a value that nearly matches."""
        unread = {name.decode() for name in {name for name, _ in pairs}} - self._read_names
        found = {f"no rule reads {quoted(name)}; it is kept as a label" for name in unread}
        conditions = (
            w for rule in self.domain.rules for w in (rule.when, rule.unless, *rule.cases)
        )
        tested = {(name, each) for when in conditions for name in when for each in when[name]}
        near = {(name, _bare(each)): each for name, each in tested if isinstance(each, bytes)}
        names = {name for name, _ in near}
        for name, value in {pair for pair in pairs if pair[0] in names} - tested:
            if meant := near.get((name, _bare(value))):
                given, wanted = (quoted(text_of(name + b"=" + each)) for each in (value, meant))
                found.add(f"{given} does not match the rules' {wanted}")
        return found

    def lacks(self, attributes: Collection[str]) -> list[str]:
        """Word each `per` that a new account leaves out, as when an upgrade has a mistyped key."""
        wanted = {name for rule in self.domain.rules for name in rule.per} - {self.rules.by}
        names = {name.decode() for name in wanted if not comes_from_end_user(name)}
        return [
            f"this new account has no {quoted(name)}; unless its requests bring one, "
            "it shares a count with all callers that lack it"
            for name in sorted(names.difference(attributes))
        ]


def _bare(value: bytes) -> str:
    return folded(normalize("NFKC", text_of(value))).rstrip(".")


class AccountReaders:
    """Reads the accounts of any domain, under one version of the rules."""

    def __init__(self, rules: Rules, secret: bytes, mask_key: bytes = b"") -> None:
        """`mask_key`, the key of masked values, is needed only to make accounts."""
        self._rules = rules
        self._readers = {
            name.decode(): AccountReader(name.decode(), domain, domain.accounts, secret, mask_key)
            for name, domain in rules.domains.items()
            if isinstance(domain, LimitList) and domain.accounts
        }

    @property
    def have_shared_months(self) -> bool:
        return any(each.shared_months for each in self._readers.values())

    def of(self, domain: str) -> AccountReader:
        """Raises NotFound."""
        if reader := self._readers.get(domain):
            return reader
        if domain.encode(errors="replace") not in self._rules.domains:
            raise NotFound(self._rules.why_no_domain(domain))
        example = '`accounts: {by: "header:X-Api-Key"}`'
        raise NotFound(
            f"{quoted(domain)} has no accounts; add {example} to a file with `limits`. "
            "Without accounts, `inspect` shows what a caller has used"
        )

    def read(self, record: dict[str, Any]) -> tuple[AccountReader, Entry] | Account:
        """Check a record of an import. An exported one has no value, and so stays an Account."""
        if "id" not in record:
            given = GivenAccount.model_validate(record)
            reader = self.of(given.domain)
            return reader, reader.entry(*reader.split(given.attributes))
        account = Account.model_validate(record)
        if own := self._readers.get(account.domain):
            pairs = own.checked(account.attributes)
            account.attributes = {name.decode(): value.decode() for name, value in pairs}
        return account

    def state(self, account: Account) -> str:
        """Return `active`, or else why a stored account has no effect."""
        if account.domain not in self._readers:
            return "its domain has no `accounts`"
        if account.scope != self._readers[account.domain].scope:
            return "it was made for another `by`, or with another secret"
        return "active"
