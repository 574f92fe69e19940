"""Each worker's copy of the accounts, so that a decision needs no round trip for them."""

import marshal
from typing import Final

from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.account_record import AccountIds, pairs_in
from ratekeeper_server.limiter.follower import Follower
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.records import ACCOUNTS, RecordStore

_PLAIN_FORMAT: Final = 2  # In this version of marshal, equal values always give equal bytes.


class AccountIndex:
    """Finds the attributes of callers, in memory."""

    def __init__(self, ids: AccountIds, older: "AccountIndex | None" = None) -> None:
        """Until `forget_older`, this saves memory by sharing with the index that it replaces."""
        self._older = older._packed if older else {}
        self._digest = ids.digest
        # As tuples, an account's attributes would take several times the memory.
        self._packed: dict[bytes, bytes] = {}

    def __len__(self) -> int:
        return len(self._packed)

    def find(self, scope: bytes, caller: bytes) -> tuple[Pair, ...] | None:
        packed = self._packed.get(self._digest(scope, caller))
        return marshal.loads(packed) if packed else None

    def add(self, account_id: str, pairs: tuple[Pair, ...]) -> None:
        digest, packed = bytes.fromhex(account_id), marshal.dumps(pairs, _PLAIN_FORMAT)
        self._packed[digest] = self._older[digest] if self._older.get(digest) == packed else packed

    def forget_older(self) -> None:
        self._older = {}

    def put(self, record_id: bytes, record: bytes | None) -> None:
        try:
            self._packed.pop(bytes.fromhex(record_id.decode()), None)
            if record:
                self.add(record_id.decode(), pairs_in(record))
        except ValueError:
            notice("an account cannot be read, and has no effect; `account list` shows it")


class AccountTable(Follower[AccountIndex]):
    """Finds the attributes of callers, and keeps up with their changes in Redis."""

    def __init__(self, store: Store, engine: Engine) -> None:
        self._ids = AccountIds(store.script.keys.secret)
        self._current = AccountIndex(self._ids)
        super().__init__(RecordStore(store, ACCOUNTS), engine)

    def _empty(self) -> AccountIndex:
        return AccountIndex(self._ids, self._current)

    def _publish(self) -> None:
        self._current = self._table
        self._current.forget_older()

    def find(self, scope: bytes, caller: bytes) -> tuple[Pair, ...] | None:
        return self._current.find(scope, caller)
