"""Says which limits a request meets, and why it misses the others.

The verdicts come from the matchers that serve requests. This module only finds the reasons.
"""

from dataclasses import dataclass, field, replace
from functools import cache
from os.path import commonprefix
from typing import AnyStr, Literal

from ratekeeper_server.charges import one_by_one
from ratekeeper_server.model import Limit
from ratekeeper_server.rules.matching.descriptor_tree import Branch, DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import (
    NO_ACCOUNTS,
    Accounts,
    Denied,
    TooLarge,
    plain_descriptor,
)
from ratekeeper_server.rules.values.addresses import UNKNOWN, address_text
from ratekeeper_server.rules.values.attributes import Attributes
from ratekeeper_server.rules.values.conditions import Choices, holds
from ratekeeper_server.rules.wording.description import (
    choices_text,
    condition_text,
    name_of,
    settings_of,
)
from ratekeeper_server.rules.wording.masking import caller_label, lacking
from ratekeeper_server.text import listing, quoted, text_of

type Descriptor = list[tuple[bytes, bytes]]


@dataclass
class Met:
    """A limit that the request meets, and its bucket there."""

    limit: str
    settings: dict[str, object]
    bucket: str


@dataclass
class Missed:
    """A limit that the request does not meet, and why."""

    limit: str
    reasons: list[str]


@dataclass
class Walk:
    """One descriptor's way down the tree."""

    descriptor: str
    reached: str
    result: str
    offered: list[str]  # These entries are below the node that it reached.


@dataclass
class Explanation:
    """All that `explain` says of one request."""

    verdict: Literal["limited", "no_limit", "exempt", "denied", "too_large"] = "no_limit"
    matched: list[Met] = field(default_factory=list)
    not_matched: list[Missed] = field(default_factory=list)  # The nearest miss comes first.
    # These are spelt as the rules read them.
    attributes: dict[str, list[str]] = field(default_factory=dict)
    access: list[str] = field(default_factory=list)
    walks: list[Walk] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, limit: Limit, subject: bytes) -> None:
        # Whoever asks has just typed these values, so they are no secret.
        bucket = caller_label(replace(limit, show_values=True), subject)
        self.matched.append(Met(name_of(limit), settings_of(limit), bucket))
        self.verdict = "limited"


def explain(
    domain: LimitList | DescriptorTree,
    descriptors: list[Descriptor],
    accounts: Accounts = NO_ACCOUNTS,
) -> Explanation:
    if isinstance(domain, DescriptorTree):
        return _explain_tree(domain, descriptors)
    return _explain_list(domain, [pair for each in descriptors for pair in each], accounts)


def _explain_list(domain: LimitList, pairs: Descriptor, accounts: Accounts) -> Explanation:
    attributes = domain.attributes(pairs, accounts)
    found = Explanation(
        attributes={text_of(name): _values(attributes, name) for name in attributes}
    )
    items = domain.access_items(attributes)
    found.access = [
        f"item {position + 1} says {verdict}" for position, verdict in filter(None, items)
    ]
    obstacle = "it is in shadow, and the request has too many values or limits for that"
    charges = []
    try:
        charges = one_by_one(domain.match(pairs, None, 1, True, accounts)[0])
    except Denied:
        found.verdict, obstacle = "denied", "the access list denies the client first"
    except TooLarge as what:
        found.verdict, obstacle = "too_large", f"the request has more than {what}"
    else:
        if domain.access_verdict(attributes) == "exempt":
            found.verdict, obstacle = "exempt", "the access list exempts the client"
    for limit, subject, _, _ in charges:
        found.add(limit, subject)
    met = {limit.name: limit for limit, _, _, _ in charges}

    @cache
    def is_among(name: bytes, choices: Choices) -> bool:
        return holds({name: choices}, attributes)

    ranked = []
    for rule in domain.rules:
        if rule.limit.name in met:
            continue
        failed = {
            name: choices for name, choices in rule.when.items() if not is_among(name, choices)
        }
        reasons = [_unmet(attributes, name, choices) for name, choices in failed.items()]
        if rule.unless and holds(rule.unless, attributes, grants=True):
            reasons.append(f"unless: {condition_text(rule.unless)}")
        likeness = sum(_likeness(attributes, name, choices) for name, choices in failed.items())
        ranked.append(((len(failed), -likeness), Missed(rule.limit.name, reasons or [obstacle])))
    found.not_matched = [missed for _, missed in sorted(ranked, key=lambda each: each[0])]

    unsent = {name for limit, subject, _, _ in charges for name in lacking(limit, subject)}
    found.notes += [
        f"the request has no {name}, so it shares a bucket with all others that have none"
        for name in sorted(unsent)
    ]
    found.notes += [
        f"no rule reads {quoted(text_of(name))}"
        for name, value in dict(pairs).items()
        if not domain.attributes([(name, value)]) and name.lower() != domain.client_ip_header
    ]
    return found


def _values(attributes: Attributes, name: bytes) -> list[str]:
    return [_value_text(value) for _, value, _ in attributes[name]]


def _value_text(value: bytes | int) -> str:
    if isinstance(value, bytes):
        return text_of(value)
    return "not an address" if value == UNKNOWN else address_text(value)


def _unmet(attributes: Attributes, name: bytes, choices: Choices) -> str:
    needed = f"when: needs {text_of(name)} {choices_text(name, choices)}"
    if name not in attributes:
        return f"{needed}, but there is none"
    return f"{needed}, but it is {listing([quoted(each) for each in _values(attributes, name)])}"


def _likeness(attributes: Attributes, name: bytes, choices: Choices) -> int:
    """Return the length of the longest start that a value shares with a choice."""
    values = [value for _, value, _ in attributes.get(name, ()) if isinstance(value, bytes)]
    texts = [choice for choice in choices if isinstance(choice, bytes)]
    return max((_shared_start(a, b) for a in values for b in texts), default=0)


def _shared_start[AnyStr: (bytes, str)](first: AnyStr, second: AnyStr) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (by character, on purpose)


def _explain_tree(tree: DescriptorTree, descriptors: list[Descriptor]) -> Explanation:
    found = Explanation()
    charges = one_by_one(tree.match(list(map(tuple, descriptors)), plain_descriptor, 1)[0])
    for limit, subject, _, _ in charges:
        found.add(limit, subject)
    met = {limit.label for limit, _, _, _ in charges}
    branches = tree.branches()
    walks = [(pairs, tree.walk(pairs)) for pairs in descriptors]
    for pairs, reached in walks:
        rule = branches.get(reached)
        if len(reached) < len(pairs):
            result = f"nothing there takes {quoted(_entries([pairs[len(reached)]], '='))}"
        elif rule and rule.limit:
            result = "it has a limit" + ("" if rule.limit.label in met else ", which is replaced")
        else:
            result = "it is unlimited" if rule and rule.unlimited else "it has no rate_limit"
        offered = [_entries(branch[-1:]) for branch in branches if branch[:-1] == reached]
        found.walks.append(Walk(_entries(pairs, "="), _entries(reached), result, offered))

    ranked = [
        (min(_parting(branch, *walk) for walk in walks), name_of(rule.limit))
        for branch, rule in branches.items()
        if rule.limit and rule.limit.label not in met
    ]
    ranked.sort(key=lambda each: each[0][0])
    found.not_matched = [Missed(name, [reason]) for (_, reason), name in ranked]
    return found


def _parting(branch: Branch, pairs: Descriptor, reached: Branch) -> tuple[tuple[int, int], str]:
    """Return a rank and the reason why a descriptor misses a node. A near miss ranks lower."""
    depth = 0
    while depth < min(len(branch), len(reached)) and branch[depth] == reached[depth]:
        depth += 1
    if depth == len(branch) == len(pairs):
        return (-depth, 0), "another limit of the request replaces it"
    if depth == len(branch):
        extra = quoted(_entries(pairs[depth:], "="))
        return (-depth, 0), f"the descriptor must end here, but goes on with {extra}"
    if depth == len(pairs):
        return (-depth, 0), f"the descriptor must go on with {quoted(_entries(branch[depth:]))}"
    needed, given = _entries([branch[depth]]), _entries([pairs[depth]], "=")
    rank = -depth, -_shared_start(needed, given)
    if depth < len(reached) and reached[depth][0] == branch[depth][0]:
        taken = quoted(_entries([reached[depth]]))
        return rank, f"entry {depth + 1}, {quoted(given)}, goes to {taken}, not {quoted(needed)}"
    return rank, f"entry {depth + 1} must be {quoted(needed)}, but is {quoted(given)}"


def _entries(entries: Branch | Descriptor, if_empty: str = "") -> str:
    return " ".join(
        text_of(key) + (f"={text_of(value)}" if value else if_empty) for key, value in entries
    )
