"""How conditions and attribute names are written in a rule file."""

from typing import Annotated, Any, Final

from pydantic import PlainValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from ratekeeper_server.rules.files.spec import SCALAR, BadKey, one_or_more, texts
from ratekeeper_server.rules.values.attributes import attribute_name
from ratekeeper_server.rules.values.conditions import When, choices

_MAX_ATTRIBUTES: Final = 32


def _when(fields: Any) -> When:
    if not isinstance(fields, dict) or not fields:
        raise PydanticCustomError("dict_type", "")
    if len(fields) > _MAX_ATTRIBUTES:
        raise ValueError(f"a condition may name {_MAX_ATTRIBUTES} attributes at most")
    when: When = {}
    for key, values in fields.items():
        try:
            name = attribute_name(key)
            if name in when:
                raise ValueError("this attribute is here twice; write its values as [a, b]")
            when[name] = choices(name, texts(values))
        except ValueError as error:
            raise BadKey(key, f"`{key[:60]}`: {error}") from None
    return when


def _per(value: Any) -> tuple[bytes, ...]:
    return tuple(sorted(set(map(attribute_name, texts(value)))))


WhenText = Annotated[
    When,
    PlainValidator(_when),
    WithJsonSchema({"type": "object", "additionalProperties": one_or_more(SCALAR)}),
]
PerText = Annotated[
    tuple[bytes, ...], PlainValidator(_per), WithJsonSchema(one_or_more({"type": "string"}))
]
