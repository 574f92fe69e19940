"""Each worker's copy of the accounts, so that a decision needs no round trip for them."""

import marshal

from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.account_record import AccountIds, pairs_in
from ratekeeper_server.limiter.follower import Follower
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.records import ACCOUNTS, RecordStore


class AccountIndex:
    """Finds the attributes of callers, in memory."""

    def __init__(self, ids: AccountIds) -> None:
        self._digest = ids.digest
        # As tuples, an account's attributes would take several times the memory.
        self._packed: dict[bytes, bytes] = {}

    def __len__(self) -> int:
        return len(self._packed)

    def find(self, scope: bytes, caller: bytes) -> tuple[Pair, ...] | None:
        packed = self._packed.get(self._digest(scope, caller))
        return marshal.loads(packed) if packed else None

    def add(self, account_id: str, pairs: tuple[Pair, ...]) -> None:
        self._packed[bytes.fromhex(account_id)] = marshal.dumps(pairs)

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
        super().__init__(RecordStore(store, ACCOUNTS), engine)

    def _empty(self) -> AccountIndex:
        return AccountIndex(self._ids)

    def find(self, scope: bytes, caller: bytes) -> tuple[Pair, ...] | None:
        return self._table.find(scope, caller)
