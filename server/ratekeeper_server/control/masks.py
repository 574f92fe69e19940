"""Names callers without their values."""

from ratekeeper_server.model import Limit
from ratekeeper_server.rules.wording.masking import Shown, shown_caller
from ratekeeper_server.store.connection import Store


class Masks:
    """Names the callers that this worker shows to operators."""

    def __init__(self, store: Store) -> None:
        self._key = store.script.keys.secret

    def shown(self, limit: Limit, subject: bytes) -> Shown:
        """Return a bucket's caller, as attributes that an operator can give back."""
        return shown_caller(limit, subject, self._key)
