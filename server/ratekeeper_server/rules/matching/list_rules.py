"""One item of `limits`, and the buckets that a request's values name in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Final

from ratekeeper_server.model import Limit, join
from ratekeeper_server.rules.files.limit_spec import LimitFile, LimitSpec
from ratekeeper_server.rules.files.spec import line_of
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.attributes import CLIENT_IP
from ratekeeper_server.rules.values.conditions import When
from ratekeeper_server.rules.values.spelling import trimmed_and_folded
from ratekeeper_server.text import quoted

MAX_BUCKETS: Final = 16  # One request can charge this many in one limit, by repeating attributes.


@dataclass(frozen=True, slots=True, eq=False)
class ListRule:
    """A limit, with the requests that it applies to."""

    limit: Limit
    with_reserve: Limit  # It is the limit as the requests in `reserved_for` meet it.
    when: When
    unless: When
    reserved_for: When
    per: tuple[bytes, ...]
    ignore_case: bool

    @property
    def names(self) -> set[bytes]:
        """The attributes that the rule reads."""
        return {*self.when, *self.unless, *self.reserved_for, *self.per}

    def subjects(self, columns: Sequence[Sequence[bytes]]) -> list[bytes]:
        """Return a subject for each combination of values. Raises TooLarge.

        There is a column of values for each name in `per`, and perhaps a last one of addresses.
        """
        if self.ignore_case:
            columns = [
                column if name == CLIENT_IP else list(map(trimmed_and_folded, column))
                for name, column in zip((*self.per, CLIENT_IP), columns, strict=False)
            ]
        if sum(map(len, columns)) == len(columns):
            return [join(*[column[0] for column in columns])]
        distinct = [sorted(set(column)) for column in columns]
        if prod(map(len, distinct)) > MAX_BUCKETS:
            if self.limit.shadow:
                return []
            raise TooLarge(f"{MAX_BUCKETS} values for one limit")
        return [join(*combination) for combination in product(*distinct)]


def compile_rules(spec: LimitFile, file: str, document: object) -> list[ListRule]:
    """Raises RulesError."""
    lines: dict[str, int] = {}
    problems = []
    for position, each in enumerate(spec.limits):
        line = line_of(document, ("limits", position, "name"))
        if each.name in lines:
            message = f"the name {quoted(each.name)} is also on line {lines[each.name]}; rename one"
            problems.append(Problem(file, line, message))
        lines[each.name] = line
    if problems:
        raise RulesError(*problems)
    return [_compile(spec.domain, each) for each in spec.limits]


def _compile(domain: str, spec: LimitSpec) -> ListRule:
    counter = join(b"limits", domain.encode(), spec.name.encode(), *spec.per)
    limits = spec.compile(counter, spec.name, domain=domain, label=spec.name, per=spec.per)
    reserved_for = spec.reserve.when if spec.reserve else {}
    return ListRule(*limits, spec.when, spec.unless, reserved_for, spec.per, spec.ignore_case)
