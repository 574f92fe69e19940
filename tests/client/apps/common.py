import os
from pathlib import Path

ADDRESS = os.environ["LIMITER"]


def may_finish():
    """A slow response goes on until the test makes this file."""
    return Path("finish").exists()
