"""Turns a log's fields into what a gateway would have sent, and that into charges."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

from ratekeeper.shared.cost_header import costs_in_header
from ratekeeper_server.charges import Charges
from ratekeeper_server.limiter.costs import exact_costs
from ratekeeper_server.model import Costs
from ratekeeper_server.replay import ReplayError
from ratekeeper_server.replay.coverage import Coverage
from ratekeeper_server.replay.entry import STATUS, Fields
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import Accounts, plain_descriptor
from ratekeeper_server.rules.values.addresses import UNKNOWN, address, address_text
from ratekeeper_server.rules.values.attributes import (
    CLIENT_IP,
    AttributeReader,
    Pair,
    attribute_name,
    comes_from_end_user,
)
from ratekeeper_server.rules.values.templates import PARAM
from ratekeeper_server.text import listing, text_of

type _Template = list[tuple[bytes, bytes | None, bytes]]
"""For each entry of a descriptor: its key, and the field that has its value, or else the value."""

_HOLDERS: Final = {b"query": b"path", b"param": b"path", b"cookie": b"header:cookie"}
_IPV4_BYTES: Final = b"0123456789."
_COMMA: Final = ord(",")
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
        # Query fields and cookies stand inside other fields, so they are counted here.
        self._inner = {
            name for name in names if self._source(name)[0] != name and not name.startswith(PARAM)
        }
        self._inner_reader, self._had_inner = AttributeReader(self._inner), Counter[bytes]()
        needed = set().union(*self._needs.values())
        self._reads_client = domain.has_access_list or CLIENT_IP in needed
        self._client_field = self._source(CLIENT_IP)[1]
        self._lists = 0  # These many requests had several addresses.
        self._names = 0  # These many had a client that is no address.

    def _source(self, name: bytes) -> tuple[bytes, bytes]:
        """Return the attribute that carries this one, and the log's field for it."""
        if name not in self._renames and b":" in name:
            name = _HOLDERS.get(name.partition(b":")[0], name)
        return name, self._renames.get(name, name)

    def charges(self, fields: Fields) -> Charges:
        """Raises Denied or TooLarge."""
        pairs = self._pairs(fields)
        if self._inner:
            holders = [pair for pair in pairs if pair[0] != b"path" or b"?" in pair[1]]
            self._had_inner.update(self._inner_reader.read(holders).keys())
        if self._reads_client and (hops := fields.get(self._client_field, b"")).strip(_IPV4_BYTES):
            self._lists += _COMMA in hops
            self._names += address(hops.rpartition(b",")[2]) == UNKNOWN
        return self._domain.match(pairs, None, 1, True, self._accounts)[0]

    def _pairs(self, fields: Fields) -> list[Pair]:
        return [(name, fields[field]) for name, field in self._sources if field in fields]

    def client(self, fields: Fields) -> str:
        """Return the address by which the access list judges a request."""
        for _, number, _ in self._domain.attributes(self._pairs(fields)).get(CLIENT_IP, []):
            if isinstance(number, int) and number != UNKNOWN:
                return address_text(number)
        return "(no address)"

    def response(self, fields: Fields) -> tuple[int, Costs]:
        """Return a line's status, which is 0 if it has none, and the named costs that it has."""
        status, costs = fields.get(self._status_field, b""), {}
        for name, field in self._cost_fields.items():
            with suppress(KeyError, ValueError):
                stated = costs_in_header(f"cost={text_of(fields[field])}")
                costs[name] = exact_costs(stated.items())["cost"]
        return int(status) if status.isdigit() and len(status) == 3 else 0, costs

    def lacking(self, coverage: Coverage) -> dict[str, dict[str, int]]:
        """By the limit's label, count the requests without each attribute that it needs."""

        def without(name: bytes) -> int:
            if name in self._inner:
                return coverage.requests - self._had_inner[name]
            return coverage.without(self._source(name)[1])

        return {
            label: {text_of(name): count for name in sorted(names) if (count := without(name))}
            for label, names in self._needs.items()
        }

    def warnings(self, coverage: Coverage) -> list[str]:
        found = [
            f"the log has no {name}, needed by {listing(labels)}. Conditions on it never hold, and"
            f" `per` puts all requests in one bucket. If a field has it, add --map {name}=FIELD"
            if count == coverage.requests
            else f"{coverage.share(count)} have no {name}, needed by {listing(labels)}. For them,"
            " conditions on it do not hold, and `per` has one bucket"
            for (name, count), labels in _by_name(self.lacking(coverage)).items()
        ]
        if self._domain.has_access_list and (count := coverage.without(self._client_field)):
            found.append(f"{coverage.share(count)} have no client_ip, needed by the access list")
        if self._names:
            found.append(
                f"{coverage.share(self._names)} have a client_ip that is not an address, so no"
                " network covers them"
            )
        if self._lists and not self._domain.has_trusted_proxies:
            found.append(
                f"{coverage.share(self._lists)} list several addresses, and the last was taken for"
                " the client, as it would be live. If that is your proxy, add it to"
                " `trusted_proxies`"
            )
        return found


class TreeMatcher:
    """Turns a log's fields into charges, for a rule file with `descriptors`.

    Envoy's configuration makes the descriptors, so here they are either stated or guessed.
    """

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
        self._left_out = [0] * len(self._templates)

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
        for at, template in enumerate(self._templates):
            try:
                entries = [(key, fields[field] if field else text) for key, field, text in template]
                descriptors.append(tuple(entries))
            except KeyError:
                self._left_out[at] += 1  # Envoy, too, leaves out a descriptor that lacks a value.
        return self._tree.match(descriptors, plain_descriptor, 1)[0]

    def _unsent(self) -> dict[tuple[bytes, ...], int]:
        """By a descriptor's keys, count the requests that could not make it."""
        found: dict[tuple[bytes, ...], int] = {}
        for template, count in zip(self._templates, self._left_out, strict=True):
            keys = tuple(key for key, _, _ in template)
            found[keys] = min(count, found.get(keys, count))
        return found

    def lacking(self, coverage: Coverage) -> dict[str, dict[str, int]]:
        """By the limit's label, count the requests that could not make its descriptor."""
        unsent = self._unsent()
        return {
            label: {text_of(b",".join(keys)): count}
            for label, keys in self._keys.items()
            if (count := unsent.get(keys, coverage.requests))
        }

    def warnings(self, coverage: Coverage) -> list[str]:
        found = [
            f"the log lacks what makes the descriptor ({keys}), so nothing met {listing(labels)}."
            " Say what Envoy sends, with --descriptor KEY=@FIELD,KEY=VALUE"
            if count == coverage.requests
            else f"{coverage.share(count)} lack what makes the descriptor ({keys}), and so did not"
            f" meet {listing(labels)}"
            for (keys, count), labels in _by_name(self.lacking(coverage)).items()
        ]
        sent = [keys for keys, count in self._unsent().items() if count < coverage.requests]
        if self._is_guess and sent:
            made = listing([f"({text_of(b','.join(keys))})" for keys in sent])
            found.append(
                f"assumed that Envoy sends {made} on every route; if not, see --descriptor"
            )
        return found


type Matcher = ListMatcher | TreeMatcher


def field_name(text: bytes) -> bytes:
    """Spell a field's name as a rule would, if it can be an attribute's name."""
    try:
        return attribute_name(text.decode())
    except ValueError:
        return text


def _remote_address(hops: bytes) -> bytes:
    """Return the client's address as Envoy sends it: the last hop, without a port."""
    last = hops.rpartition(b",")[2].strip()
    number = address(last) if b":" in last else UNKNOWN
    return last if number == UNKNOWN else address_text(number).encode()


def _by_name(lacking: dict[str, dict[str, int]]) -> dict[tuple[str, int], list[str]]:
    labels: dict[tuple[str, int], list[str]] = {}
    for label, counts in lacking.items():
        for name_and_count in counts.items():
            labels.setdefault(name_and_count, []).append(f"`{label}`")
    return labels
