"""Each worker's copy of the accounts, so that a decision needs no round trip for them."""

from ratekeeper_server.engine import Engine
from ratekeeper_server.limiter.account_record import AccountIds, pairs_in
from ratekeeper_server.limiter.follower import Follower
from ratekeeper_server.notices import notice
from ratekeeper_server.rules.matching.matcher import pack_account
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.store.connection import Store
from ratekeeper_server.store.records import ACCOUNTS, RecordStore


class AccountIndex:
    """Finds the attributes of callers, in memory."""

    def __init__(self, ids: AccountIds, older: AccountIndex | None = None) -> None:
        """Until `forget_older`, this saves memory by sharing with the index that it replaces."""
        self._older = older.packed if older else {}
        self.id_of = ids.digest
        self.packed: dict[bytes, bytes] = {}

    def __len__(self) -> int:
        return len(self.packed)

    def add(self, account_id: str, pairs: tuple[Pair, ...]) -> None:
        digest, packed = bytes.fromhex(account_id), pack_account(pairs)
        self.packed[digest] = self._older[digest] if self._older.get(digest) == packed else packed

    def forget_older(self) -> None:
        self._older = {}

    def put(self, record_id: bytes, record: bytes | None) -> None:
        try:
            self.packed.pop(bytes.fromhex(record_id.decode()), None)
            if record:
                self.add(record_id.decode(), pairs_in(record))
        except ValueError:
            notice("an account cannot be read, and has no effect; `account list` shows it")


class AccountTable(Follower[AccountIndex]):
    """Finds the attributes of callers, and keeps up with their changes in Redis."""

    def __init__(self, store: Store, engine: Engine) -> None:
        self._ids = AccountIds(store.script.keys.secret)
        self._current = AccountIndex(self._ids)
        self.packed, self.id_of = self._current.packed, self._ids.digest
        super().__init__(RecordStore(store, ACCOUNTS), engine)

    def _empty(self) -> AccountIndex:
        return AccountIndex(self._ids, self._current)

    def _publish(self) -> None:
        self._current = self._table
        self._current.forget_older()
        self.packed = self._current.packed
