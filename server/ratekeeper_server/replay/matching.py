"""Turns a log's fields into what a gateway would have sent, and that into charges."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Final, TypeAlias

from ratekeeper.shared.cost_header import costs_in_header
from ratekeeper_server.charges import Charges
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.model import Costs
from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.entry import STATUS, Fields
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import Accounts, plain_descriptor
from ratekeeper_server.rules.values.addresses import UNKNOWN, address, address_text
from ratekeeper_server.rules.values.attributes import CLIENT_IP, attribute_name, comes_from_end_user
from ratekeeper_server.rules.values.templates import PARAM
from ratekeeper_server.text import listing, text_of

_Template: TypeAlias = list[tuple[bytes, bytes | None, bytes]]
"""For each entry of a descriptor: its key, and the field that has its value, or else the value."""

_HOLDERS: Final = {b"query": b"path", b"param": b"path", b"cookie": b"header:cookie"}
_USUAL_KEYS: Final = {b"authority": b"host", b"user_agent": b"header:user-agent"}


class ListMatcher:
    """Turns a log's fields into charges, for a rule file with `limits`."""

    def __init__(
        self, domain: LimitList, renames: Mapping[bytes, bytes], accounts: Accounts
    ) -> None:
        self._domain, self._renames, self._accounts = domain, renames, accounts
        self._needs = {rule.limit.label: rule.names for rule in domain.rules}
        names = {CLIENT_IP, b"method", domain.client_ip_header or CLIENT_IP}
        names = names.union(*self._needs.values())
        if domain.accounts:  # A plain name may be stored, and so need not be in the log.
            names.add(by := domain.accounts.by)
            for label, own in self._needs.items():
                self._needs[label] = {each if comes_from_end_user(each) else by for each in own}
        self._cost_fields = {
            name: self._source(name.encode())[1] for name in domain.cost_names if name
        }
        for limit in domain.limits:
            if limit.count_on or limit.refund_on or limit.reset_on:
                self._needs[limit.label].add(STATUS)
            if limit.counts:
                self._needs[limit.label].add(limit.counts.encode())
        self._sources = list(dict(map(self._source, sorted(names))).items())
        self.wanted = {field for _, field in self._sources} | {*self._cost_fields.values()}
        self._status_field = self._source(STATUS)[1]
        if any(limit.needs_report for limit in domain.limits):
            self.wanted.add(self._status_field)
        # Parameters and cookies that no line has had yet: the field, and how each would start.
        self._awaited = {
            name: (self._source(name)[1], name.partition(b":")[2] + b"=")
            for name in names
            if self._source(name)[0] != name and not name.startswith(PARAM)
        }

    def _source(self, name: bytes) -> tuple[bytes, bytes]:
        """The attribute that carries this one, and the log's field for it."""
        if name not in self._renames and b":" in name:
            name = _HOLDERS.get(name.partition(b":")[0], name)
        return name, self._renames.get(name, name)

    def charges(self, fields: Fields) -> Charges:
        """Raises Denied or TooLarge."""
        if self._awaited:
            for name, (field, start) in list(self._awaited.items()):
                if start in fields.get(field, b""):
                    del self._awaited[name]
        pairs = [(name, fields[field]) for name, field in self._sources if field in fields]
        return self._domain.match(pairs, None, 1, True, self._accounts)[0]

    def response(self, fields: Fields) -> tuple[int, Costs]:
        """Return a line's status, which is 0 if it has none, and the named costs that it has."""
        status, costs = fields.get(self._status_field, b""), {}
        for name, field in self._cost_fields.items():
            with suppress(KeyError, ValueError):
                stated = costs_in_header(f"cost={text_of(fields[field])}")
                costs[name] = exact_costs(stated.items())["cost"]
        return int(status) if status.isdigit() and len(status) == 3 else 0, costs

    def lacks(self, seen: Collection[bytes]) -> dict[str, list[str]]:
        """By the limit's label, the attributes that no line had."""
        return {
            label: sorted(
                text_of(name)
                for name in names
                if name in self._awaited or self._source(name)[1] not in seen
            )
            for label, names in self._needs.items()
        }

    def warnings(self, seen: Collection[bytes]) -> list[str]:
        found = [
            f"the log has no {name}, needed by {listing(labels)}. Conditions on it never hold, and"
            f" `per` puts all requests in one bucket. If a field has it, add --map {name}=FIELD"
            for name, labels in _by_name(self.lacks(seen)).items()
        ]
        if self._domain.has_access_list and self._source(CLIENT_IP)[1] not in seen:
            found.append("the log has no client_ip, needed by the access list")
        return found


class TreeMatcher:
    """Envoy's configuration makes the descriptors, so they are either stated or guessed."""

    def __init__(
        self, tree: DescriptorTree, renames: Mapping[bytes, bytes], stated: Sequence[str]
    ) -> None:
        self._tree, self._renames, self._is_guess = tree, renames, not stated
        rules = [(tuple(key for key, _ in path), rule) for path, rule in tree.branches().items()]
        self._keys = {rule.limit.label: keys for keys, rule in rules if rule.limit}
        guessed = dict.fromkeys(keys for keys, rule in rules if rule.limit or rule.replaces)
        self._templates: list[_Template] = [
            [self._entry(each) for each in os.fsencode(text).split(b",")] for text in stated
        ] or [[(key, self._field(key), b"") for key in keys] for keys in guessed]
        self.wanted = {field for each in self._templates for _, field, _ in each if field}

    def _field(self, key: bytes) -> bytes:
        name = field_name(key.removeprefix(b":"))
        return self._renames.get(field_name(key)) or _USUAL_KEYS.get(name, name)

    def _entry(self, text: bytes) -> tuple[bytes, bytes | None, bytes]:
        key, equals, value = text.strip().partition(b"=")
        if not key or value == b"@":
            raise ReplayError("write each entry of --descriptor as KEY, KEY=VALUE or KEY=@FIELD")
        if not equals:
            return key, self._field(key), b""
        return (key, field_name(value[1:]), b"") if value.startswith(b"@") else (key, None, value)

    def charges(self, fields: Fields) -> Charges:
        if CLIENT_IP in fields:
            fields[CLIENT_IP] = _remote_address(fields[CLIENT_IP])
        descriptors = []
        for template in self._templates:
            try:
                entries = [(key, fields[field] if field else text) for key, field, text in template]
                descriptors.append(tuple(entries))
            except KeyError:
                continue  # Envoy, too, leaves out a descriptor that lacks a value
        return self._tree.match(descriptors, plain_descriptor, 1)[0]

    def _sent(self, seen: Collection[bytes]) -> list[tuple[bytes, ...]]:
        return [
            tuple(key for key, _, _ in template)
            for template in self._templates
            if all(field in seen for _, field, _ in template if field)
        ]

    def lacks(self, seen: Collection[bytes]) -> dict[str, list[str]]:
        """By the limit's label, the descriptor that no line made."""
        sent = set(self._sent(seen))
        return {
            label: [text_of(b",".join(keys))]
            for label, keys in self._keys.items()
            if keys not in sent
        }

    def warnings(self, seen: Collection[bytes]) -> list[str]:
        found = [
            f"the log lacks what makes the descriptor ({keys}), so nothing met {listing(labels)}."
            " Say what Envoy sends, with --descriptor KEY=@FIELD,KEY=VALUE"
            for keys, labels in _by_name(self.lacks(seen)).items()
        ]
        if self._is_guess and (sent := self._sent(seen)):
            made = listing([f"({text_of(b','.join(keys))})" for keys in sent])
            found.append(
                f"assumed that Envoy sends {made} on every route; if not, see --descriptor"
            )
        return found


Matcher: TypeAlias = ListMatcher | TreeMatcher


def field_name(text: bytes) -> bytes:
    """As a rule would spell it, if it can be an attribute's name."""
    try:
        return attribute_name(text.decode())
    except ValueError:
        return text


def _remote_address(hops: bytes) -> bytes:
    """As Envoy sends it: the last hop, without a port."""
    last = hops.rpartition(b",")[2].strip()
    number = address(last) if b":" in last else UNKNOWN
    return last if number == UNKNOWN else address_text(number).encode()


def _by_name(lacks: dict[str, list[str]]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for label, names in lacks.items():
        for name in names:
            labels.setdefault(name, []).append(f"`{label}`")
    return labels
