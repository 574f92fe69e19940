"""Works out what a domain's rules need Envoy to send and to answer, and what cannot be derived."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from ratekeeper_server.gateway_config.sources import Entry, Kind, Source, in_request
from ratekeeper_server.limiter.verdict import BY_POLICY, DENIAL
from ratekeeper_server.model import MAX_CHARGES, Algorithm, OnFailure, Response
from ratekeeper_server.rules.loader import Domain
from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import NO_RULE
from ratekeeper_server.rules.values.attributes import INNER_PATH
from ratekeeper_server.text import listing, quoted

# Envoy lists a request's proxies and its peer in this header, which the application never sees.
HOPS_HEADER: Final = "ratekeeper-hops"

_HOPS: Final = Entry("client_ip", Source(Kind.HEADER, HOPS_HEADER))
_PEER: Final = Entry("remote_address", Source(Kind.ENVOY))
_ANY_REQUEST: Final = Entry("ratekeeper.request", Source(Kind.VALUE, "1"))
_IN_EVERY_REQUEST: Final = {"client_ip", "remote_address", "method", "host", "path"}
_ENVOYS_KEYS: Final = "remote_address", "source_cluster", "destination_cluster"


@dataclass
class Needs:
    """What one domain asks of Envoy."""

    domain: str
    is_by_descriptor: bool  # Its file has `descriptors`, so the reply has no headers of ours.
    has_slots: bool
    has_reports: bool
    statuses: set[int]  # The protocol cannot say these.
    descriptors: list[tuple[Entry, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Each says what the user must still see to.

    @property
    def lists_hops(self) -> bool:
        return (_HOPS,) in self.descriptors


def needs_of(name: str, domain: Domain, given: Mapping[str, Source], is_sidecar: bool) -> Needs:
    """Derive a domain's needs, with the sources that the user has given. Raises ValueError."""
    limits = domain.limits
    responses = {limit.response for limit in limits}
    if any(limit.on_failure is OnFailure.deny for limit in limits):
        responses.add(BY_POLICY[OnFailure.deny].response)
    if isinstance(domain, LimitList) and domain.denies_some:
        responses.add(DENIAL.response)
    needs = Needs(
        name,
        is_by_descriptor=isinstance(domain, DescriptorTree),
        has_slots=any(limit.algorithm is Algorithm.semaphore for limit in limits),
        has_reports=any(limit.needs_report for limit in limits),
        statuses={each.status for each in responses} - {Response().status},
    )
    if isinstance(domain, LimitList):
        _add_attributes(needs, domain, given, is_sidecar)
    else:
        _add_branches(needs, domain, given, is_sidecar)
    if len(needs.descriptors) > MAX_CHARGES:
        raise ValueError(
            f"these rules need {len(needs.descriptors):,} descriptors, "
            f"and a request with more than {MAX_CHARGES} is refused"
        )
    if dropping := [quoted(limit.label) for limit in limits if limit.response.drop]:
        needs.notes.append(
            f"Envoy cannot close a connection for `drop`, so {listing(dropping)} will answer 429."
        )
    sent = {entry.key for descriptor in needs.descriptors for entry in descriptor}
    needs.notes += [
        f"--attribute {quoted(key)} is not used, since no complete descriptor has that key."
        if needs.is_by_descriptor
        else f"--attribute {quoted(key)} is not used, since no rule reads it."
        for key in given
        if key not in sent
    ]
    return needs


def _add_attributes(
    needs: Needs, domain: LimitList, given: Mapping[str, Source], is_sidecar: bool
) -> None:
    """Give each attribute its own descriptor, since Envoy drops one that lacks any entry."""
    entries: list[Entry] = []
    missing = []
    for name in (each.decode() for each in domain.reads.names if each != INNER_PATH):
        if name.startswith("query:"):
            continue  # The query comes with the path, which is among the names.
        if name.startswith("cookie:"):
            name = "header:cookie"
        if source := given.get(name) or in_request(name):
            entries.append(Entry(name, source))
        elif name == "client_ip":
            # A sidecar's remote_address is whatever its caller has put in X-Forwarded-For.
            entries.append(_HOPS if domain.has_trusted_proxies or is_sidecar else _PEER)
        else:
            missing.append(name)
    if not any(entry.key in _IN_EVERY_REQUEST for entry in entries):
        entries.append(_ANY_REQUEST)  # Envoy does not ask about a request without descriptors.
    needs.descriptors = [(entry,) for entry in dict.fromkeys(entries)]
    for name in missing:
        may_be_stored = domain.accounts and name.encode() != domain.accounts.by
        needs.notes.append(
            f"Envoy does not send {quoted(name)}, so it must come from callers' accounts or "
            "from --attribute."
            if may_be_stored
            else f"Envoy does not send {quoted(name)}: no condition on it will match, and limits "
            f"per it will have one bucket for all. Supply it with --attribute {name}=SOURCE."
        )


def _add_branches(
    needs: Needs, domain: DescriptorTree, given: Mapping[str, Source], is_sidecar: bool
) -> None:
    """Add a descriptor for each branch that has a rule, if all of its keys have a source."""
    descriptors, notes = [], []
    for branch, rule in domain.branches().items():
        if rule is NO_RULE:
            continue
        levels = [(key.decode(), value.decode()) for key, value in branch]
        keys = quoted(", ".join(key for key, _ in levels))
        sources = [(key, given.get(key) or _implied(key, value)) for key, value in levels]
        if unknown := [quoted(key) for key, source in sources if not source]:
            notes.append(
                f"Envoy does not send the descriptor {keys}, so its limits will not apply. "
                f"Supply {listing(unknown)} with --attribute NAME=SOURCE."
            )
            continue
        descriptors.append(tuple(Entry(key, source) for key, source in sources if source))
        notes += [
            f"Envoy sends `generic_key` as {quoted(value)} with every request. "
            "If it is meant for some routes, move the `rate_limits` to those."
            for key, value in levels
            if key == "generic_key" and key not in given
        ]
        if rule.reserve:
            notes.append(f"The `reserve` of {keys} is used only if Envoy sends what it asks for.")
    # Branches that differ only in their values share a descriptor, which would else count twice.
    needs.descriptors = list(dict.fromkeys(descriptors))
    if is_sidecar and any(_PEER in each for each in descriptors):
        notes.append(
            "A sidecar takes `remote_address` from X-Forwarded-For, which callers can set."
        )
    if not descriptors:
        notes.append("No descriptor could be derived, so only your routes' `rate_limits` apply.")
        if needs.has_slots or needs.has_reports:
            notes.append("Those must also send `ratekeeper.lease` back when the stream ends.")
    needs.notes += dict.fromkeys(notes)


def _implied(key: str, value: str) -> Source | None:
    """Return the source that a node's key has by Envoy's own naming, if it has one."""
    if key in _ENVOYS_KEYS:
        return Source(Kind.ENVOY)
    if key == "generic_key" and value and "*" not in value:
        return Source(Kind.VALUE, value)
    return None
