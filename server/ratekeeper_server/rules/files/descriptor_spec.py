"""The rule file of envoyproxy/ratelimit: a tree of `descriptors`."""

import re
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Final, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from ratekeeper_server.model import UNITS_US, Algorithm
from ratekeeper_server.rules.files.limit_settings import LimitSettings, OnFailureText
from ratekeeper_server.rules.files.quantities import MAX_PERIOD_US, Rate, whole_number
from ratekeeper_server.rules.files.spec import WHOLE, BadKey, Count, Spec, Text, from_text, one_of

_OTHER_BASE: Final = re.compile(r"0[0-7]+|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+")
_CHANGE_COUNTING: Final = LimitSettings.model_fields.keys() - {"on_failure", "show_values"}


def _uint32(text: str) -> int:
    # That service's YAML reader takes 010 for octal, and passes over a plus sign and underscores.
    digits = text.removeprefix("+").replace("_", "")
    if _OTHER_BASE.fullmatch(digits[:80]):
        digits = str(int(digits[:80], 8 if digits.isdigit() else 0))
    return whole_number(digits, 2**32 - 1)


class _PeerSpec(Spec):
    # That service checks keys against one flat list, so its users' files may have them anywhere.
    tolerated: ClassVar[set[str]] = {
        *("domain", "key", "value", "descriptors", "rate_limit", "unit", "requests_per_unit"),
        *("unlimited", "shadow_mode", "quota_mode", "name", "replaces", "detailed_metric"),
        *("value_to_metric", "share_threshold", "metadata"),
    }


class Replaced(_PeerSpec):
    """Names a limit that this one takes the place of."""

    name: Text = Field(min_length=1)


class RateLimit(_PeerSpec, LimitSettings):
    """The limit of one node."""

    unit: Annotated[str, one_of(UNITS_US)] | None = None
    requests_per_unit: Annotated[int, from_text(_uint32), WHOLE] | None = None
    unit_multiplier: Count | None = None
    unlimited: bool = False
    name: Text = ""
    replaces: list[Replaced] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _no_unit_when_unlimited(cls, fields: Any) -> Any:
        # Beside `unlimited`, that service takes anything but a real unit for none.
        is_unlimited = isinstance(fields, dict) and "unlimited" in fields and "unit" in fields
        if is_unlimited and str(fields["unit"]).lower() not in UNITS_US:
            with suppress(ValidationError):
                if TypeAdapter(bool).validate_python(fields["unlimited"]):
                    del fields["unit"]
        return fields

    @property
    def is_peer(self) -> bool:
        """Whether it has none of our settings, and so behaves as in envoyproxy/ratelimit."""
        return self.model_fields_set.isdisjoint(_CHANGE_COUNTING)

    def stated_rate(self) -> Rate | None:
        if not self.unit:
            return self.rate
        period_us = UNITS_US[self.unit] * (self.unit_multiplier or 1)
        return Rate(Fraction(self.requests_per_unit or 0), period_us)

    def chosen_algorithm(self) -> Algorithm:
        if self.unit and not self.algorithm and self.burst is None:
            return Algorithm.fixed_window
        return super().chosen_algorithm()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(replaced.name == self.name for replaced in self.replaces):
            raise BadKey("replaces", "a limit cannot replace its own name")
        if self.unlimited:
            if self.unit or not self.is_peer:
                raise BadKey("unlimited", "an unlimited rule takes no `unit`, `rate` or the like")
            return self
        if self.unit and self.rate:
            raise BadKey("rate", "give `rate`, or `unit` with `requests_per_unit`, not both")
        if not self.unit and (self.is_peer or self.requests_per_unit or self.unit_multiplier):
            raise BadKey(
                "requests_per_unit", "`unit` is missing; use one of " + ", ".join(UNITS_US)
            )
        rate = self.stated_rate()
        if rate and (rate.period_us > MAX_PERIOD_US or self.unit_multiplier == 0):
            raise BadKey("unit_multiplier", "`unit_multiplier` must give from one unit to 5 years")
        self.check_settings()
        return self


class Descriptor(_PeerSpec):
    """One node of the tree, which matches one entry of a descriptor."""

    key: Text = Field(min_length=1)
    value: Text = ""
    rate_limit: RateLimit | None = None
    descriptors: list[Descriptor] = Field(default_factory=list)
    shadow_mode: bool = False
    quota_mode: bool = False
    share_threshold: bool = False
    detailed_metric: bool = False
    value_to_metric: bool = False
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def is_wildcard(self) -> bool:
        return "*" in self.key or "*" in self.value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.share_threshold and not self.is_wildcard:
            raise BadKey("share_threshold", "`share_threshold` needs a `value` with a *")
        return self


class DescriptorFile(_PeerSpec):
    """One domain's rules, in envoyproxy/ratelimit's form."""

    domain: Text = Field(min_length=1)
    descriptors: list[Descriptor] = Field(default_factory=list)
    on_failure: OnFailureText = "error"
    """What this file's limits answer when Redis cannot, unless they say otherwise."""

    @model_validator(mode="after")
    def _pass_policy_on(self) -> Self:
        nodes = list(self.descriptors) if "on_failure" in self.model_fields_set else []
        while nodes:
            node = nodes.pop()
            nodes += node.descriptors
            if node.rate_limit:
                node.rate_limit.inherit_policy(self.on_failure)
        return self
