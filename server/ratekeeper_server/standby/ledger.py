"""Adds what the standby has admitted to the shared Redis, once that answers again.

The amounts are in the standby, where they age as their limits do. A worker only keeps the buckets
that it has charged. Whichever worker first reads an amount also clears it, so it is sent once.
"""

from collections import defaultdict
from time import monotonic
from typing import Final

from ratekeeper_server.charges import CLEAR, FORCE, TAKE, Charge, by_column
from ratekeeper_server.engine import Backend, Engine, Job, outcomes_of
from ratekeeper_server.model import MAX_COST, Limit
from ratekeeper_server.notices import notice
from ratekeeper_server.standby.shares import late_form, unsent_of
from ratekeeper_server.store.keys import Keys

MAX_BUCKETS: Final = 100_000
# When those are taken, a limit can still add this many on each tag, up to as many again in all.
_RESERVED_BUCKETS: Final = 1000
AT_ONCE: Final = 100
_CALM_SECONDS: Final = 0.5  # Until its breaker opens, a Redis that has gone silent looks well.


class Ledger:
    """The buckets in which one worker has admitted something that the shared Redis lacks."""

    def __init__(self, keys: Keys, standby: Backend) -> None:
        self._keys, self._standby = keys, standby
        # The buckets' digests are kept by limit and hash tag.
        self._digests: dict[tuple[Limit, int], set[bytes]] = defaultdict(set)
        self._count = 0
        self._added_at: dict[int, float] = {}

    def __len__(self) -> int:
        return self._count

    def add(self, limit: Limit, digest: bytes) -> None:
        tag = self._keys.tag_of(digest)
        self._added_at[tag] = monotonic()
        own = self._digests[limit, tag]
        if digest in own:
            return
        if self._count < (2 * MAX_BUCKETS if len(own) < _RESERVED_BUCKETS else MAX_BUCKETS):
            own.add(digest)
            self._count += 1
        else:
            notice(
                f"{limit.domain}/{limit.label} has had too many callers without Redis, "
                "so what the later ones used will not be added to their counts"
            )

    async def send_some(self, shared: Engine, instances: int) -> None:
        """Send a few amounts to the shards that answer, those of the longest periods first."""
        calm = monotonic() - _CALM_SECONDS
        tags = {tag for tag, at in self._added_at.items() if at < calm and shared.answers(tag)}
        buckets: list[tuple[Limit, bytes]] = []
        due = [each for each in self._digests if each[1] in tags]
        for limit, tag in sorted(due, key=lambda each: -each[0].period_us):
            own = self._digests[limit, tag]
            buckets += [(limit, own.pop()) for _ in range(min(len(own), AT_ONCE - len(buckets)))]
            if own:
                break
            del self._digests[limit, tag]
        if not buckets:
            return
        self._count -= len(buckets)
        takings: list[Charge] = [
            (unsent_of(limit, instances), digest, 0, action)
            for limit, digest in buckets
            for action in (TAKE, CLEAR)
        ]
        outcomes = await outcomes_of(self._standby, by_column(takings))
        for (limit, digest), (_, left, _, _, _) in zip(buckets, outcomes[::2], strict=False):
            if amount := MAX_COST - left:
                # If Redis fails again before this has run, its retry queue keeps it.
                shared.submit(Job(by_column([(late_form(limit), digest, amount, FORCE)])))
