"""Checks a YAML tree against a pydantic model, and words what is wrong for the file's author."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Final, Literal, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from ratekeeper_server.rules.files import quantities
from ratekeeper_server.rules.files.yaml_reader import Map
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.text import quoted, suggest

# As when all their items are commented out.
_MAY_BE_BLANK: Final = {"limits", "access", "trusted_proxies"}
_EXPECTED: Final = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "dict_type": "a mapping (`key: value` lines)",
    "list_type": "a list (lines that start with `- `)",
    "model_type": "a mapping (`key: value` lines)",
    "string_type": "a single value",
}


def from_text(parse: Callable[[str], Any], written_as: Any = str) -> PlainValidator:
    def validate(value: object) -> Any:
        if not isinstance(value, str):
            raise PydanticCustomError("string_type", "")
        return parse(value)

    return PlainValidator(validate, json_schema_input_type=written_as)


def one_of(choices: Collection[str]) -> PlainValidator:
    def choose(text: str) -> str:
        word = text.strip().lower().replace("-", "_").replace(" ", "_")
        if word not in choices:
            raise ValueError(f"unknown value {quoted(text)}; {suggest(word, choices)}")
        return word

    # The Literal makes editors offer the choices.
    return from_text(choose, Literal[tuple(sorted(choices))] | str)


def texts(value: Any) -> list[str]:
    """Read one value, or a list of them, as a list."""
    values = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, str) for each in values):
        raise ValueError("give a value, or a list of values")
    return values


def one_or_more(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema, "minItems": 1}]}


# We read every scalar as text, but an editor's YAML does not.
SCALAR: Final = {"type": ["string", "number", "boolean"]}
WHOLE: Final = WithJsonSchema({"type": ["integer", "string"]})
Text = Annotated[str, WithJsonSchema(SCALAR)]
Count = Annotated[int, from_text(quantities.whole_number), WHOLE]
Amount = Annotated[
    Fraction, from_text(quantities.amount), WithJsonSchema({"type": ["number", "string"]})
]
DurationUs = Annotated[int, from_text(quantities.duration_us)]
RateText = Annotated[quantities.Rate, from_text(quantities.rate)]


class BadKey(ValueError):
    """Comes from a check of several keys, and says whose line to report."""

    def __init__(self, key: str, message: str, within: tuple[int | str, ...] = ()) -> None:
        super().__init__(message)
        self.key, self.within = key, within


class Spec(BaseModel):
    """A mapping in a rule file."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    # Keys that are passed over with a warning, where they are not fields.
    tolerated: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_and_tolerated(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, Map):
            return fields
        kept = {}
        known = cls.model_fields
        for key, value in fields.items():
            if key in known:
                if value is not None:
                    kept[key] = value
                elif key not in cls.tolerated and key not in _MAY_BE_BLANK:
                    raise BadKey(key, f"`{key}` must not be empty")
            elif key.startswith("x-") and "domain" in known:
                continue  # Such a key is only a place for YAML anchors.
            elif key in cls.tolerated and info.context:
                info.context(fields.lines[key], f"`{key}` has no effect at this level")
            else:
                kept[key] = value
        return kept


def check[S: Spec](model: type[S], file: str, document: Any, warnings: list[Problem]) -> S:
    """Raises RulesError."""

    def warn(line: int, message: str) -> None:
        warnings.append(Problem(file, line, message))

    try:
        return model.model_validate(document, context=warn)
    except ValidationError as error:
        problems = [Problem(file, *_explain(model, document, each)) for each in error.errors()]
        raise RulesError(*problems) from None


def check_fields[S: Spec](model: type[S], fields: Mapping[str, str]) -> S:
    """Check settings that come from no file against a model. Raises ValueError."""
    try:
        return check(model, "", fields, [])
    except RulesError as error:
        raise ValueError("; ".join(each.message for each in error.problems)) from None


def _explain(model: type[Spec], document: Any, error: ErrorDetails) -> tuple[int, str]:
    path, kind = error["loc"], error["type"]
    cause = error.get("ctx", {}).get("error")
    line = line_of(
        document, (*path, *cause.within, cause.key) if isinstance(cause, BadKey) else path
    )
    key = next((part for part in reversed(path) if isinstance(part, str)), "the file")
    name = f"each item of `{key}`" if path and isinstance(path[-1], int) else quoted(key)
    if kind == "extra_forbidden":
        return line, f"unknown key {name}; {suggest(key, _model_at(model, path[:-1]).model_fields)}"
    if kind == "missing":
        return line, f"{name} is missing"
    if isinstance(cause, BadKey):
        return line, str(cause)
    if error["input"] is None or kind in ("string_too_short", "too_short"):
        return line, f"{name} must not be empty"
    if kind in _EXPECTED:
        return line, f"{name} must be {_EXPECTED[kind]}"
    return line, f"{quoted(key)}: {cause or error['msg']}"


def line_of(value: Any, path: tuple[int | str, ...]) -> int:
    """Return the line of the last step of this path that exists."""
    line = getattr(value, "line", 1)
    for step in path:
        with suppress(AttributeError, LookupError, TypeError):
            line, value = value.lines[step], value[step]
    return line


def _model_at(model: type[Spec], path: tuple[int | str, ...]) -> type[Spec]:
    for step in path:
        if isinstance(step, str) and step in model.model_fields:
            model = next(_models_in(model.model_fields[step].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[Spec]]:
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
