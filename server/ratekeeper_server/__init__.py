"""The Ratekeeper service. docs/architecture.md explains how its parts fit."""

import gc
import sys


def main() -> None:
    gc.set_threshold(50_000)  # What the imports make lives for ever, so scans of it are wasted.
    # The command is installed even without the extra that it needs.
    try:
        from ratekeeper_server.cli import ratekeeper

        ratekeeper()
    except ModuleNotFoundError as error:
        sys.exit(
            f"ratekeeper: {error}. The command needs the `server` extra: "
            'in a checkout, run pip install ".[server]"'
        )
