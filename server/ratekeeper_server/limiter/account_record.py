"""An account as it is stored and exported."""

from hashlib import blake2b
from typing import Annotated, Final, TypedDict

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic_core import to_json

from ratekeeper_server.model import join
from ratekeeper_server.rules.values.attributes import Pair

AccountId = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Stamp = Annotated[str, Field(pattern="^[0-9a-f]{8}$")]
_HashedSubject = Annotated[str, Field(pattern="^([0-9a-f]{64}|[0-9a-f]{96})?$")]

_SCOPE_LENGTH: Final = 8


class Account(BaseModel):
    """An account in format 1. It has a hash of the caller's value, and never the value."""

    model_config = ConfigDict(extra="forbid")

    id: AccountId
    domain: str
    scope: str  # It tells whether `by` and the secret are still what the id was made with.
    caller: str  # This is the masked name.
    attributes: dict[str, str]
    # These find its buckets in the limits that are `per` the value (see control/key_buckets.py).
    subjects: dict[_Stamp, _HashedSubject] = Field(default_factory=dict)

    @property
    def pairs(self) -> tuple[Pair, ...]:
        return tuple([(name.encode(), value.encode()) for name, value in self.attributes.items()])

    def record(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


def new_record(
    id: str, domain: str, scope: str, caller: str, pairs: tuple[Pair, ...], subjects: dict[str, str]
) -> bytes:
    """Return the `record` of an Account whose fields are known to be right, without making it."""
    fields = {"id": id, "domain": domain, "scope": scope, "caller": caller}
    return to_json({**fields, "attributes": dict(pairs), "subjects": subjects})


class _Attributes(TypedDict):
    attributes: dict[bytes, bytes]


_read_attributes: Final = TypeAdapter(_Attributes).validator.validate_json


def pairs_in(record: bytes) -> tuple[Pair, ...]:
    """Read only what a decision needs, which takes a third of the time. Raises ValueError."""
    return tuple(_read_attributes(record)["attributes"].items())


def read_account(record: bytes) -> Account | None:
    try:
        return Account.model_validate_json(record)
    except ValueError:
        return None


class AccountIds:
    """Makes the ids of accounts, under one secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._hashers: dict[bytes, blake2b] = {}  # Only rule files make scopes, so they are few.

    def digest(self, scope: bytes, caller: bytes) -> bytes:
        """Return the id of a caller's account, as bytes."""
        try:
            hasher = self._hashers[scope].copy()
        except KeyError:
            self._hashers[scope] = blake2b(
                join(b"account", scope), digest_size=16, key=self._secret
            )
            return self.digest(scope, caller)
        hasher.update(caller)
        return hasher.digest()

    def scope_mark(self, scope: bytes) -> str:
        """Return the `scope` of the records that are made now."""
        return self.digest(b"scope", scope).hex()[:_SCOPE_LENGTH]
