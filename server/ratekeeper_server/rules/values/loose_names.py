"""Recognises an attribute's name as people write it at the top of a column."""

import re
from contextlib import suppress

from ratekeeper_server.rules.values.attributes import attribute_name


def folded(name: str) -> str:
    """Return one spelling for `billing_day`, `billing-day` and `Billing Day`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def is_key_name(text: str, by: str) -> bool:
    """Return whether a name means the accounts' `by`. `X-Api-Key` means `header:x-api-key`."""
    with suppress(ValueError):
        text = attribute_name(text).decode()
    return folded(text) in (folded(by), folded(by.partition(":")[2] or by))
