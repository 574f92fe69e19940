"""Finds the limits and buckets that an operator means, among the rules and the inline limits."""

from itertools import islice
from typing import Any, Final, NamedTuple

from ratekeeper_server.control.account_reader import key_names
from ratekeeper_server.control.callers import Caller, NotFound
from ratekeeper_server.control.inline_limit import InlineLimit, meant_by
from ratekeeper_server.control.inline_registry import InlineRegistry
from ratekeeper_server.limiter.override_table import OverrideTable
from ratekeeper_server.model import INLINE, MAX_CHARGES, Limit
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.loader import Domain
from ratekeeper_server.rules.matching.matcher import Accounts, Bucket
from ratekeeper_server.rules.wording.description import terms_text
from ratekeeper_server.rules.wording.masking import lacking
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
        """An outage must not pass for a mistake of the operator's."""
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
        if not found:
            raise NotFound(f"these attributes name no caller's bucket; {_needs(scope)}")
        return found

    def own_and_shared(self, asked: Caller) -> list[Bucket]:
        """Return the caller's buckets, and the shared ones that such a request meets."""
        met = []
        if domain := self._scope(asked).domain:
            (plan, subjects, _), _ = domain.match(asked.pairs, None, 1, False, self._accounts)
            met = list(zip(plan.limits, subjects, strict=True))
            met = [each for each in met if _is_asked_for(asked, *each)]
        try:
            own = self.buckets(asked)
        except NotFound:
            if not met:
                raise
            own = []
        buckets = {
            (each.label, each.source, subject): (each, subject) for each, subject in own + met
        }
        return list(buckets.values())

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
    """The bucket of requests that lack an attribute is not that of a caller named without it."""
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
