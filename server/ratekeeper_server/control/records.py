"""What the operations on overrides and on accounts have in common."""

from typing import Annotated, Any, Final

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ratekeeper_server.store.records import PAGE

UNREADABLE: Final = "it cannot be read"


class Import(BaseModel):
    """Some records, of which none is written if one is bad."""

    model_config = ConfigDict(extra="forbid")

    records: Annotated[list[dict[str, Any]], Field(max_length=PAGE)]
    dry_run: bool = False


class Page(BaseModel):
    """A place in a listing. The first is 0, and each answer gives the next."""

    model_config = ConfigDict(extra="forbid")

    cursor: Annotated[int, Field(ge=0, lt=2**64)] = 0


class BadRecord(ValueError):
    """The record at this position in an import cannot be used."""

    def __init__(self, position: int, cause: ValueError) -> None:
        self.position, self.cause = position, cause


def cause_of(error: Exception) -> str:
    """Word an error without repeating its input, which may be a secret."""
    if not isinstance(error, ValidationError):
        return str(error)
    return "; ".join(
        ": ".join([*map(str, each["loc"][:1]), each["msg"].removeprefix("Value error, ")])
        for each in error.errors()[:5]
    )
