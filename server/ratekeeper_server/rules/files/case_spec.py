"""One item of a limit's `cases`."""

from typing import Final, Self

from pydantic import model_validator

from ratekeeper_server.rules.files.condition_spec import WhenText
from ratekeeper_server.rules.files.spec import Amount, BadKey, Count, RateText, Spec

CASE_SETTINGS: Final = "rate", "burst", "concurrency", "cost"


class Case(Spec):
    """Settings for some of a limit's requests. Each comes from the first case that states it."""

    when: WhenText
    """The requests that it applies to."""
    rate: RateText | None = None
    """In place of the limit's own, and with the same period."""
    burst: Amount | None = None
    """In place of the limit's own."""
    concurrency: Count | None = None
    """In place of the limit's own."""
    cost: Amount | None = None
    """What such a request costs this limit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set.isdisjoint(CASE_SETTINGS):
            raise BadKey("when", "a case needs a `rate`, `burst`, `concurrency` or `cost`")
        return self
