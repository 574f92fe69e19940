"""One item of `limits`: its limit in each case, and the buckets that a request's values name."""

import struct
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import product
from math import prod
from typing import Final, NamedTuple

from ratekeeper_server.model import Limit, join
from ratekeeper_server.rules.files.case_spec import CASE_SETTINGS
from ratekeeper_server.rules.files.limit_spec import LimitFile, LimitSpec
from ratekeeper_server.rules.files.spec import line_of
from ratekeeper_server.rules.matching.matcher import TooLarge
from ratekeeper_server.rules.problems import Problem, RulesError
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    comes_from_end_user,
    has_unknown_kind,
)
from ratekeeper_server.rules.values.spelling import trimmed_and_folded
from ratekeeper_server.rules.values.templates import PARAM, Template
from ratekeeper_server.text import listing, quoted, text_of

MAX_BUCKETS: Final = 16  # One request can charge this many in one limit, by repeating attributes.
ID_SIZE: Final = 6
_VARIANT: Final = struct.Struct("<4HB?")
REFERENCE_SIZE: Final = ID_SIZE + _VARIANT.size


class Variant(NamedTuple):
    """The things that make one rule's limit differ from one request to another."""

    cases: tuple[int, ...] = (0, 0, 0, 0)  # Each setting comes from this case, or 0 for the rule.
    day: int = 1  # The caller's month starts on this day.
    has_reserve: bool = False


class ListRule:
    """A limit, with the requests that it applies to."""

    __slots__ = (
        *(
            "_by_account",
            "_domain",
            "_headers",
            "_limits",
            "_spec",
            "cases",
            "id",
            "ignore_case",
            "limit",
        ),
        *("per", "reserved_for", "starts", "unless", "when"),
    )

    def __init__(self, file: LimitFile, spec: LimitSpec) -> None:
        self.when, self.unless, self.per = spec.when, spec.unless, spec.per
        self.reserved_for = spec.reserve.when if spec.reserve else {}
        self.cases = [case.when for case in spec.cases]
        self.starts = spec.starts if isinstance(spec.starts, bytes) else b""
        self.ignore_case = spec.ignore_case
        self.id = blake2b(
            join(file.domain.encode(), spec.name.encode()), digest_size=ID_SIZE
        ).digest()
        self._domain, self._headers = file.domain, file.headers
        self._by_account = bool(file.accounts) and not all(map(comes_from_end_user, self.names))
        self._limits: dict[Variant, Limit] = {}
        self._spec: LimitSpec | None = spec
        self.limit = self.variant(Variant(has_reserve=True))  # Operators see this one.
        if not (spec.cases or self.starts or spec.reserve):
            self._spec = None  # It has one variant, and thousands of specs would take much memory.

    @property
    def names(self) -> set[bytes]:
        """The attributes that the rule reads."""
        conditions = self.when, self.unless, self.reserved_for, *self.cases
        return {*self.per, *filter(None, [self.starts]), *(n for each in conditions for n in each)}

    @property
    def templates(self) -> list[Template]:
        return [each for each in self.when.get(b"path", ()) if isinstance(each, Template)]

    def variant(self, variant: Variant) -> Limit:
        if self._spec is None:
            return self.limit
        variant = variant._replace(has_reserve=variant.has_reserve or not self.reserved_for)
        if variant not in self._limits:
            counter = join(b"limits", self._domain.encode(), self._spec.name.encode(), *self.per)
            limits = self._spec.in_cases(variant.cases, variant.day).compile_item(
                counter,
                domain=self._domain,
                headers=self._headers,
                reads_accounts=self._by_account,
                reference=self.id + _VARIANT.pack(*variant.cases, *variant[1:]),
            )
            self._limits[variant] = limits[variant.has_reserve]
        return self._limits[variant]

    def by_reference(self, reference: bytes) -> Limit:
        """Return the variant that had this reference, or the nearest to it since a reload."""
        *cases, day, has_reserve = _VARIANT.unpack_from(reference, ID_SIZE)
        known = tuple(number if number <= len(self.cases) else 0 for number in cases)
        return self.variant(Variant(known, day if 1 <= day <= 31 else 1, has_reserve))

    def strictest_cases(self, matching: Sequence[tuple[int, bool]]) -> tuple[int, ...]:
        """Choose a case for each setting. Each that matches is (number, whether for certain)."""
        if not (matching and self._spec):
            return Variant().cases
        chosen: list[int] = []
        for setting in CASE_SETTINGS:
            candidates = []
            for number, is_certain in [*matching, (0, True)]:
                if not number or getattr(self._spec.cases[number - 1], setting) is not None:
                    candidates.append(number)
                    if is_certain:
                        break
            chosen.append(self._spec.strictest(setting, candidates, chosen))
        return tuple(chosen)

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


def compile_rules(
    spec: LimitFile, file: str, document: object, warnings: list[Problem]
) -> list[ListRule]:
    """Raises RulesError."""
    rules = [ListRule(spec, each) for each in spec.limits]
    lines: dict[str, int] = {}
    problems = []
    for position, rule in enumerate(rules):
        name, line = rule.limit.name, line_of(document, ("limits", position, "name"))
        if name in lines:
            message = f"the name {quoted(name)} is also on line {lines[name]}; rename one"
            problems.append(Problem(file, line, message))
        lines[name] = line
        per_line = line_of(document, ("limits", position, "per"))
        problems += [Problem(file, per_line, each) for each in _misspelt_parameters(rule)]
        warnings += [Problem(file, line, each) for each in _doubts(rule)]
    if problems:
        raise RulesError(*problems)
    return rules


def _misspelt_parameters(rule: ListRule) -> Iterator[str]:
    """Name each parameter in `per` that the rule's paths lack, although they have others."""
    known = sorted({name for path in rule.templates for _, name in path.parameters})
    # Release 0.1.0 refused `{id}` but took `{user-id}` for plain text, and its files must load.
    if all(b"-" in name for name in known):
        return
    for name in rule.per:
        if name.startswith(PARAM) and name not in known:
            parameter = text_of(name.removeprefix(PARAM))
            choices = listing([quoted(text_of(each)) for each in known], " or ")
            yield (
                f"no path of this limit's `when` has {{{parameter}}}, so all its callers would "
                f"share one bucket; write {choices}"
            )


def _doubts(rule: ListRule) -> Iterator[str]:
    """Name the attributes that will not come from where the rule's author seems to expect."""
    if comes_from_end_user(rule.starts):
        yield f"an end user can send {quoted(text_of(rule.starts))}, and so end its own month early"
    for name in sorted(rule.names):
        shown = quoted(text_of(name))
        if name.startswith(PARAM):
            paths = rule.when.get(b"path", ())
            having = [each for each in rule.templates if name in dict(each.parameters).values()]
            if not having or len(having) < len(paths):
                parameter = text_of(name.removeprefix(PARAM))
                yield f"{shown} needs {{{parameter}}} in each path of this limit's `when`"
        elif has_unknown_kind(name):
            yield (
                f"Ratekeeper does not derive {shown}, so the caller must send an attribute of that "
                "very name. The kinds that it reads are header:, query:, cookie: and param:"
            )
