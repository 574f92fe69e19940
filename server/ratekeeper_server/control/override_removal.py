"""Says which of a caller's overrides to remove, since a brief one may lie over a standing one."""

from datetime import UTC, datetime
from math import inf
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from ratekeeper_server.control.callers import Caller
from ratekeeper_server.control.override_index import terms_of
from ratekeeper_server.limiter.override_record import Override, OverrideId, Ruling, read_time
from ratekeeper_server.store.records import PAGE
from ratekeeper_server.text import listing


def end_of(ruling: Ruling) -> str:
    return f" until {datetime.fromtimestamp(ruling.until, UTC):%F %T} UTC" if ruling.until else ""


class Removal(BaseModel):
    """Names the overrides to remove, by id or by caller, and perhaps by their kind or end."""

    model_config = ConfigDict(extra="forbid")

    ids: Annotated[list[OverrideId], Field(max_length=PAGE)] = []
    caller: Caller | None = None
    only: Literal["rate", "concurrency", "exempt", "block"] | None = None
    until: float | None = None  # For the one with no end, it is infinite.
    all: bool = False

    @field_validator("until", mode="before")
    @classmethod
    def _read_time(cls, value: object) -> object:
        return inf if value == "never" else read_time(value)

    def _means(self, ruling: Ruling) -> bool:
        value = getattr(ruling, self.only) if self.only else True
        # A listing shows whole seconds, and an end that is given with its fraction is exact.
        ends = ruling.end, ruling.until and int(ruling.until), ruling.until and round(ruling.until)
        is_then = self.until is None or self.until in ends
        return value is not None and value is not False and is_then

    def split(self, override: Override) -> tuple[list[Ruling], Override | None]:
        """Return the rulings that are meant, and what is left without them."""
        lasting = override.with_rulings([override, *override.then]) or override
        rulings = [lasting, *lasting.then]
        left = override.with_rulings([each for each in rulings if not self._means(each)])
        return list(filter(self._means, rulings)), left

    def check(self, override: Override | None) -> None:
        """Raise ValueError if several of one caller's overrides would go unasked."""
        if override and not self.all and len(meant := self.split(override)[0]) > 1:
            choices = listing([terms_of(each) + end_of(each) for each in meant], "; then ")
            raise ValueError(
                f"{override.caller} has several overrides in {override.limit}: {choices}. "
                "Say which to remove with `only` (such as --only block) or `until`, or say `all`"
            )
