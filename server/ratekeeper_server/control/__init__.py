"""What operators can see and change while the service runs."""

from ratekeeper_server.store.link import StoreError as Unavailable

__all__ = ["Unavailable"]
