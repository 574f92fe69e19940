import os
from pathlib import Path

from ratekeeper import _cache

ADDRESS = os.environ["LIMITER"]

if "NO_CACHE" in os.environ:  # Each check reaches the service, so a reset shows at once.
    _cache.TRUSTED_FOR = 0


def may_finish():
    """A slow response goes on until the test makes this file."""
    return Path("finish").exists()


def answer_to(query):
    """Return the status and the headers that a request to /reply asks for, or crash."""
    if query["status"] == "crash":
        raise RuntimeError("on purpose")
    return int(query["status"]), {"Ratekeeper-Cost": query["cost"]} if "cost" in query else {}
