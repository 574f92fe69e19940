"""Our own rule file: a list of `limits`."""

import re
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from ratekeeper_server.rules.files.condition_spec import PerText, WhenText
from ratekeeper_server.rules.files.limit_settings import LimitSettings
from ratekeeper_server.rules.files.spec import (
    BadKey,
    Count,
    Spec,
    Text,
    from_text,
    one_or_more,
    texts,
)
from ratekeeper_server.rules.values.addresses import Network, network
from ratekeeper_server.text import quoted


def _sources(value: Any) -> list[Network | str]:
    """Networks, and the paths of list files."""
    sources: list[Network | str] = []
    for each in value if isinstance(value, list) and value else [value]:
        if isinstance(each, dict):
            if list(each) != ["file"]:
                raise ValueError(
                    "write a list file as {file: PATH}, and quote an address that ends in :"
                )
            if any("\0" in name for name in texts(each["file"])):
                raise ValueError("a path cannot have a NUL")
            sources += texts(each["file"])
        else:
            try:
                sources += map(network, texts(each))
            except ValueError as error:
                raise ValueError(f"{error}; write a list file as {{file: PATH}}") from None
    return sources


def _header(text: str) -> bytes:
    name = text.strip().lower().removeprefix("header:")
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise ValueError(f"{quoted(text)} is not one header's name, such as CF-Connecting-IP")
    return f"header:{name}".encode()


_FILE = {"type": "object", "properties": {"file": {"type": "string"}}, "required": ["file"]}
Sources = Annotated[
    list[Network | str],
    PlainValidator(_sources),
    WithJsonSchema(one_or_more({"anyOf": [{"type": "string"}, _FILE]})),
]


class Access(Spec):
    """One of the three, with addresses, networks, `all` or {file: PATH}."""

    allow: Sources = Field(default_factory=list)
    """Let in, and still limited."""
    deny: Sources = Field(default_factory=list)
    """Refused with 403."""
    exempt: Sources = Field(default_factory=list)
    """Let in, and never limited."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise BadKey("", "each item of `access` has just one of allow, deny and exempt")
        return self


class LimitSpec(LimitSettings):
    name: Text = Field(min_length=1, max_length=200)
    """Shown to callers. A limit keeps its counts for as long as it keeps its name."""
    when: WhenText = Field(default_factory=dict)
    """The requests that it applies to: for each attribute, values, * patterns or networks."""
    unless: WhenText = Field(default_factory=dict)
    """The requests that it does not apply to."""
    per: PerText = ()
    """One bucket for each combination of these attributes. The default is one for all."""
    ignore_case: bool = False
    """Whether values of `per` that differ only in case or surrounding spaces share a bucket."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.check_settings()
        if self.ignore_case and not self.per:
            raise BadKey("ignore_case", "`ignore_case` applies to the values of `per`; add one")
        return self


class LimitFile(Spec):
    model_config = ConfigDict(title="Ratekeeper rules")

    domain: Text = Field(min_length=1)
    """The name by which callers ask for these rules."""
    trusted_proxies: Sources = Field(default_factory=list)
    """Addresses to pass over, from the right, in X-Forwarded-For."""
    client_ip_header: Annotated[bytes, from_text(_header)] = Field(default_factory=bytes)
    """The header in which trusted_proxies send the client's address, such as CF-Connecting-IP."""
    ipv4_prefix: Count = 32
    """IPv4 clients that share this many bits share a bucket."""
    ipv6_prefix: Count = 64
    """IPv6 clients that share this many bits share a bucket."""
    access: list[Access] = Field(default_factory=list)
    """Read in order, before any limit. The first match wins."""
    limits: list[LimitSpec] = Field(default_factory=list)
    """Every limit that matches applies."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, most in ("ipv4_prefix", 32), ("ipv6_prefix", 128):
            if getattr(self, key) > most:
                raise BadKey(key, f"`{key}` must be from 0 to {most}")
        if self.client_ip_header and not self.trusted_proxies:
            message = (
                "anyone can send that header, so list the proxies that do in `trusted_proxies`"
            )
            raise BadKey("client_ip_header", message)
        return self
