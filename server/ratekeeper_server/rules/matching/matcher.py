"""What both rule forms have in common: a request goes in, and its charges come out."""

import marshal
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Protocol
from zlib import crc32

from ratekeeper_server.charges import TAKE, Charges
from ratekeeper_server.model import Limit, join
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.rules.values.conditions import Privilege

type Bucket = tuple[Limit, bytes]
"""A bucket is a limit, and the subject whose count it is."""


class Terms(NamedTuple):
    """What a descriptor says about its own charge."""

    action: int = TAKE
    cost: int | None = None  # Without one, the request's cost applies.
    rate: tuple[int, int] | None = None  # This count and period take the place of the rules.


type Descriptor = tuple[tuple[Pair, ...], Terms | None]
"""A descriptor is its entries, and its terms if it states any."""

type Decoder = Callable[[Any], Descriptor]
"""A decoder reads a descriptor as it was sent. It is called only for those not seen before."""


def plain_descriptor(entries: tuple[Pair, ...]) -> Descriptor:
    """Decode a descriptor that is given as its entries."""
    return entries, None


def size_of(part: Any) -> int:
    """Return roughly the memory of a descriptor or an attribute, as the key of a memo."""
    return len(part) + 40 if type(part) is bytes else sum(map(size_of, part)) + 60


@dataclass(frozen=True, slots=True, eq=False)
class DescriptorRule:
    """What a rule file with `descriptors` says of one descriptor."""

    limit: Limit | None = None
    unlimited: bool = False
    replaces: tuple[str, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
    # This says who may use the reserve, and has the rule that includes it.
    reserve: tuple[Privilege, DescriptorRule] | None = None


NO_RULE: Final = DescriptorRule()

type Match = tuple[Charges, Sequence[DescriptorRule] | None]
"""A match is a request's charges and, if descriptors are judged one by one, the rule of each."""


class Reads(NamedTuple):
    """The attributes that a domain's rules read. A caller need send no others."""

    version: int  # It follows from the names, and is never 0.
    names: tuple[bytes, ...]
    needed: frozenset[bytes]  # The other names are read only for rare requests, or as a precaution.

    @classmethod
    def of(cls, names: Iterable[bytes], needed: Iterable[bytes]) -> Reads:
        listed = tuple(sorted(set(names)))
        return cls(crc32(join(*listed)) or 1, listed, frozenset(needed))


class Denied(Exception):
    """The access list refuses the client."""

    def __init__(self, address: int) -> None:
        self.address = address


class TooLarge(Exception):
    """The request has more than this. It gets a refusal, since a gateway lets errors through."""


class Accounts(Protocol):
    """The attributes that are stored for callers."""

    @property
    def packed(self) -> Mapping[bytes, bytes]:
        """Each account's attributes by its id, as `pack_account` gives them."""

    def id_of(self, scope: bytes, caller: bytes) -> bytes:
        """`AccountRules` says what the scope and the caller are."""


def pack_account(pairs: tuple[Pair, ...]) -> bytes:
    """Return an account's attributes as bytes, which take a fraction of the tuples' memory."""
    return marshal.dumps(pairs, 2)  # In this version, equal values always give equal bytes.


unpack_account: Final[Callable[[bytes], tuple[Pair, ...]]] = marshal.loads


def find_account(accounts: Accounts, scope: bytes, caller: bytes) -> tuple[Pair, ...] | None:
    packed = accounts.packed.get(accounts.id_of(scope, caller))
    return unpack_account(packed) if packed else None


class SameAccount:
    """Accounts in which every caller has these attributes or, without any, has no account."""

    def __init__(self, pairs: tuple[Pair, ...] | None) -> None:
        self.packed = {} if pairs is None else {b"": pack_account(pairs)}

    def id_of(self, scope: bytes, caller: bytes) -> bytes:
        return b""


NO_ACCOUNTS: Final[Accounts] = SameAccount(None)


class Matcher(Protocol):
    """One domain's rules."""

    limits: list[Limit]
    cost_names: frozenset[str]  # Some limit counts each of these.
    reads: Reads

    def match(
        self,
        parts: Sequence[Hashable],
        decode: Decoder | None,
        cost: int,
        may_deny: bool = True,
        accounts: Accounts = NO_ACCOUNTS,
    ) -> Match:
        """Find a request's charges. Raises Denied or TooLarge.

        With a decoder, the parts are descriptors. Without one, they are attributes, each a pair.
        """

    def owned_by(
        self, pairs: list[Pair], name: str | None, accounts: Accounts = NO_ACCOUNTS
    ) -> Iterator[Bucket]:
        """Find the buckets that an operator means by these attributes, in all limits or one."""
