"""A client whose connections can all be dropped, when they may lead to the wrong server."""

from contextlib import suppress
from typing import Any
from weakref import WeakSet

from redis import RedisError
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.client import PubSub


class PooledClient(Redis):
    """Keeps track of its subscriptions, which never give their connections back to the pool."""

    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(connection_pool=pool)
        self.auto_close_connection_pool = True
        self._subscriptions = WeakSet[PubSub]()

    def pubsub(self, **options: Any) -> PubSub:
        subscription = super().pubsub(**options)
        self._subscriptions.add(subscription)
        return subscription

    async def drop_connections(self) -> None:
        """Close them all. A command in flight gets its reply first, so no write is in doubt."""
        await self.connection_pool.update_active_connections_for_reconnect()
        for subscription in list(self._subscriptions):
            if subscription.connection:
                await subscription.connection.disconnect(nowait=True)
        with suppress(RedisError, OSError):
            await self.connection_pool.disconnect(inuse_connections=False)
