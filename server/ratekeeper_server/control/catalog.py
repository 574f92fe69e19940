"""Finds the limits and buckets that an operator means, among the rules and the inline limits."""

from itertools import islice
from typing import Any, Final, NamedTuple

from ratekeeper_server.control.account_reader import key_names
from ratekeeper_server.control.callers import Caller, NotFound, raw_pair
from ratekeeper_server.control.inline_limit import InlineLimit, meant_by
from ratekeeper_server.control.inline_registry import InlineRegistry
from ratekeeper_server.control.unread_attributes import Unread, unread
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import INLINE, MAX_CHARGES, Limit
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.loader import Domain
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import Accounts, Bucket
from ratekeeper_server.rules.values.attributes import CLIENT_IP
from ratekeeper_server.rules.wording.description import terms_text
from ratekeeper_server.rules.wording.masking import (
    caller_pairs,
    is_preflight,
    lacking,
    mask_in,
    resembles_mask,
)
from ratekeeper_server.store.link import StoreError
from ratekeeper_server.text import listing, quoted, suggest, text_of

MOST_LISTED: Final = 200  # This bounds the rules, and apart from them the inline limits.


class _Scope(NamedTuple):
    """The limits that a caller's domain and `limit` leave."""

    domain: Domain | None
    rules: list[Limit]
    inline: list[InlineLimit]


class Catalog:
    """Every limit that operators can reach. Each operation starts with `refresh`."""

    def __init__(
        self, rules: LiveRules, inline: InlineRegistry, overrides: OverrideTable, accounts: Accounts
    ) -> None:
        self._rules, self._inline = rules, inline
        self._overrides, self._accounts = overrides, accounts
        self._labels: dict[tuple[str, str], Limit] = {}
        self._alike: dict[tuple[str, frozenset[bytes]], list[str]] = {}
        self._alike_version = ""

    async def refresh(self) -> None:
        """Catch up with the accounts, the overrides and the inline limits."""
        await self._overrides.refresh()
        await self._refresh_inline()

    async def _refresh_inline(self) -> None:
        await self._inline.refresh()
        limits = [each.limit for each in self._all_inline()]
        self._labels = {(each.domain, each.label): each for each in reversed(limits)}

    def _all_inline(self) -> list[InlineLimit]:
        return [each for domain in self._inline.domains.values() for each in domain]

    def _domain_names(self) -> list[str]:
        ruled = [each.decode() for each in self._rules.current.domains]
        return list(dict.fromkeys(ruled + list(self._inline.domains)[:MOST_LISTED]))

    def find(self, domain: str, label: str) -> Limit | None:
        return self._rules.current.limits.get((domain, label)) or self._labels.get((domain, label))

    def variants(self, domain: str, label: str, reference: bytes) -> list[Limit]:
        """Return the rule's variant that has this reference, or each of an inline limit's terms."""
        if not (limit := self._rules.current.limits.get((domain, label))):
            inline = self._inline.domains.get(domain, [])
            return [each.limit for each in inline if each.limit.label == label]
        rules = self._rules.current.domains[domain.encode()]
        if isinstance(rules, LimitList) and reference:
            return [rules.rule_named(limit.name).by_reference(reference)]
        return [limit]

    def of_same_caller(self, limit: Limit, subject: bytes, most: int) -> list[Bucket]:
        """Return a bucket as it is without overrides, and the others that its attributes name."""
        written = self.variants(limit.domain, limit.label, limit.reference)
        written.sort(key=lambda each: each.source != limit.source)
        found = [(each, subject) for each in written[:1]]
        if is_preflight(limit, subject):
            return found
        pairs = caller_pairs(limit, subject)
        others: list[Bucket] = []
        if domain := self._rules.current.domains.get(limit.domain.encode()):
            for name in self._rules_per(limit.domain, frozenset(dict(pairs)))[:most]:
                others += domain.owned_by(pairs, name, self._accounts)
        inline = self._inline.domains.get(limit.domain, [])
        others += islice((one for each in inline for one in each.buckets(pairs, False)), most)
        # A value that is read for a second time may give another, which is not this caller's.
        others = [each for each in others if set(caller_pairs(*each)) <= set(pairs)]
        by_label = {each[0].label: each for each in reversed(found + others)}
        return sorted(by_label.values(), key=lambda each: each[0].label != limit.label)[:most]

    def _rules_per(self, domain: str, names: frozenset[bytes]) -> list[str]:
        """Return the names of the limits that are `per` some of these attributes and no others."""
        current = self._rules.current
        if self._alike_version != current.version or len(self._alike) > MOST_LISTED:
            self._alike, self._alike_version = {}, current.version
        if (domain, names) not in self._alike:
            limits = current.domains[domain.encode()].limits
            self._alike[domain, names] = [e.name for e in limits if e.per and names >= set(e.per)]
        return self._alike[domain, names]

    def unread(self, asked: Caller) -> list[Unread]:
        """Return the caller's attributes that no limit of its domain reads."""
        domain, inline = asked.rules_if_any(self._rules.current), self._inline.domains
        return [] if asked.is_masked else unread(asked.pairs, domain, inline.get(asked.domain, []))

    def slips(self, asked: Caller) -> list[str]:
        """Return a warning for each attribute that may not name the caller who is meant."""
        return [*map(str, self.unread(asked))] + [
            f"{quoted(value)} is taken as a real value; a mask has `#` and 8 of 0-9 and a-f"
            for _, value in asked.attributes
            if resembles_mask(value)
        ]

    def access(self, asked: Caller) -> str | None:
        """Return `deny` or `exempt` if the access list says so of the caller's address."""
        domain = asked.rules_if_any(self._rules.current)
        if not (isinstance(domain, LimitList) and domain.has_access_list):
            return None
        pairs = [raw_pair(name, value) for name, value in asked.attributes if not mask_in(value)]
        if CLIENT_IP not in (attributes := domain.attributes(pairs)):
            return None
        verdict = domain.access_verdict(attributes)
        return None if verdict == "allow" else verdict

    def _scope(self, asked: Caller) -> _Scope:
        domain = asked.rules_if_any(self._rules.current)
        rules, inline = domain.limits if domain else [], self._inline.domains.get(asked.domain, [])
        if not domain and not inline:
            hint = suggest(asked.domain, self._domain_names())
            message = f"the rules have no domain {quoted(asked.domain)}, nor has any inline limit"
            raise self._unless_unread(NotFound(f"{message}; {hint}"))
        if (name := asked.limit) is None:
            return _Scope(domain, rules, inline)
        # A rule's name never means an inline limit too.
        if not name.startswith(INLINE) and (named := list(filter(asked.names, rules))):
            return _Scope(domain, named, [])
        if found := meant_by(name, inline):
            return _Scope(None, [], found)
        labels = [each.label for each in rules] + [each.limit.label for each in inline]
        raise self._unless_unread(asked.no_such_limit(list(dict.fromkeys(labels))))

    def _unless_unread(self, error: NotFound) -> Exception:
        """Return the error or, if the inline limits could not be read, the outage behind it."""
        return StoreError(self._inline.failure) if self._inline.failure else error

    def named_limits(self, asked: Caller) -> list[Limit]:
        """Return one limit for each label that the caller's `limit` means."""
        _, rules, inline = self._scope(asked)
        return rules + list({each.limit.label: each.limit for each in inline}.values())

    def buckets(self, asked: Caller) -> list[Bucket]:
        """Return the caller's own. A shared one is meant only if named, with no attributes."""
        domain, rules, inline = scope = self._scope(asked)
        pairs, is_named = asked.pairs, asked.limit is not None
        if domain and pairs:
            owned = domain.owned_by(pairs, asked.limit, self._accounts)
            found = list(islice(owned, MAX_CHARGES + 1))
        else:
            found = [(each, b"") for each in rules if is_named and each.per == ()]
        if len(found) > MAX_CHARGES:
            raise ValueError(f"that is a caller of over {MAX_CHARGES} limits; name one")
        found += [bucket for each in inline for bucket in each.buckets(pairs, is_named)]
        # Without an attribute that is misspelt, the others would mean more buckets than are meant.
        if slips := [each for each in self.unread(asked) if each.meant]:
            raise ValueError(
                f"no limit reads {quoted(slips[0].name)}; did you mean {quoted(slips[0].meant)}?"
            )
        if not found:
            raise NotFound(f"these attributes name no caller's bucket; {_needs(scope)}")
        return found

    def own_and_shared(self, asked: Caller) -> list[tuple[Bucket, bool]]:
        """Return the caller's buckets and the shared ones it meets, and which are its own."""
        met = []
        if domain := self._scope(asked).domain:
            (plan, subjects, _), _ = domain.match(asked.pairs, None, 1, False, self._accounts)
            met = list(zip(plan.limits, subjects, strict=True))
            met = [each for each in met if _is_asked_for(asked, *each)]
        try:
            own = self.buckets(asked)
        except NotFound:
            if not met and not self.access(asked):
                raise
            own = []
        buckets = {
            (each.label, each.source, subject): (each, subject) for each, subject in own + met
        }
        owned = {(limit.label, subject) for limit, subject in own}
        return [(each, (each[0].label, each[1]) in owned) for each in buckets.values()]

    async def listed(self, search: str, domain: str | None) -> dict[str, Any]:
        await self._refresh_inline()

        def is_wanted(limit: Limit) -> bool:
            is_found = search.lower() in f"{limit.domain}/{limit.label}".lower()
            return is_found and domain in (None, limit.domain)

        current = self._rules.current
        rules = list(filter(is_wanted, current.limits.values()))
        inline = [each for each in self._all_inline() if is_wanted(each.limit)]
        inline.sort(key=lambda each: (not each.is_repeated, -each.last_used))
        shown = sorted(inline[:MOST_LISTED], key=lambda each: (each.limit.domain, each.limit.label))
        return {
            "version": current.version,
            "total": len(rules) + len(inline),
            "domains": self._domain_names(),
            "accounts": key_names(current),
            "limits": [_row(each, each.per or (), None) for each in rules[:MOST_LISTED]]
            + [_row(each.limit, each.per, each.last_used) for each in shown],
            "warnings": [self._inline.failure] if self._inline.failure else [],
        }


def _is_asked_for(asked: Caller, limit: Limit, subject: bytes) -> bool:
    """Return whether a bucket that the attributes meet is one that the operator means.

    The bucket of requests that lack an attribute is not meant merely because the operator has left
    that attribute out.
    """
    missing = {*lacking(limit, subject), *(["path"] if b"path" in (limit.per or ()) else [])}
    is_theirs = set(map(str.lower, missing)) <= {name.lower() for name, _ in asked.attributes}
    return is_theirs and (asked.limit is None or asked.names(limit))


def _row(limit: Limit, per: tuple[bytes, ...], last_used: float | None) -> dict[str, Any]:
    return {
        "domain": limit.domain,
        "limit": limit.label,
        "terms": terms_text(limit),
        "per": list(map(text_of, per)),
        "shadow": limit.shadow,
        "inline": bool(limit.source),
        "last_used": last_used,
    }


def _needs(scope: _Scope) -> str:
    limits = [(each, each.per) for each in scope.rules] + [(e.limit, e.per) for e in scope.inline]
    needs = [
        limit.label if per is None else " and ".join(map(text_of, per))
        for limit, per in limits
        if per != ()
    ]
    if not needs:
        return "everyone shares the bucket, so name the limit and give no attributes"
    hint = "; a Django view that has had no key of this form must be named"
    has_views = any(each.is_view for each in scope.inline)
    return "give " + listing(dict.fromkeys(needs), ", or ") + (hint if has_views else "")
