import os
from pathlib import Path

ADDRESS = os.environ["LIMITER"]


def may_finish():
    """A slow response goes on until the test makes this file."""
    return Path("finish").exists()


def answer_to(query):
    """Return the status and the headers that a request to /reply asks for, or crash."""
    if query["status"] == "crash":
        raise RuntimeError("on purpose")
    return int(query["status"]), {"Ratekeeper-Cost": query["cost"]} if "cost" in query else {}
