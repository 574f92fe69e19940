"""Lists the limits with the requests that they apply to, the access lists, and a request to try."""

from collections.abc import Iterator
from typing import Any, Final

from ratekeeper_server.control.catalog import MOST_LISTED, Catalog
from ratekeeper_server.rules.live import LiveRules
from ratekeeper_server.rules.loader import Rules
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.wording.description import condition_text, source_text
from ratekeeper_server.rules.wording.example import example_request
from ratekeeper_server.text import text_of

MOST_SOURCES: Final = 20  # An item of an access list names this many, and counts the rest.


class RuleBook:
    """Adds to the catalog's list what only the rule files know."""

    def __init__(self, catalog: Catalog, rules: LiveRules) -> None:
        self._catalog, self._rules = catalog, rules
        # Finding an example walks all the rules, so it is done once for each version of them.
        self._examples: dict[str, dict[str, Any] | None] = {}

    async def listed(self, search: str, domain: str | None) -> dict[str, Any]:
        answer = await self._catalog.listed(search, domain)
        rules = self._rules.current
        for row in answer["limits"]:
            row |= _conditions(rules, row["domain"], row["limit"])
        if rules.version not in self._examples:
            self._examples = {rules.version: _example(rules)}
        access = [each for each in _access(rules) if domain in (None, each["domain"])]
        return answer | {
            "access": access[:MOST_LISTED],
            "access_total": len(access),
            "example": self._examples[rules.version],
        }


def _conditions(rules: Rules, domain: str, label: str) -> dict[str, Any]:
    """Word a rule's conditions. Any other limit has none, or has them in its label."""
    limit = rules.limits.get((domain, label))
    if not (rule := limit and rules.rule_at(limit.reference)):
        return {"when": "", "unless": "", "cases": 0}
    return {
        "when": condition_text(rule.when),
        "unless": condition_text(rule.unless),
        "cases": len(rule.cases),
    }


def _access(rules: Rules) -> Iterator[dict[str, Any]]:
    for name, domain in rules.domains.items():
        items = domain.access if isinstance(domain, LimitList) else []
        for position, (effect, sources) in enumerate(items, 1):
            yield {
                "domain": text_of(name),
                "position": position,
                "effect": effect,
                "sources": list(map(source_text, sources[:MOST_SOURCES])),
                "total": len(sources),
            }


def _example(rules: Rules) -> dict[str, Any] | None:
    for name, domain in rules.domains.items():
        if (pairs := example_request(domain)) is not None:
            attributes = [[text_of(key), text_of(value)] for key, value in pairs]
            return {"domain": text_of(name), "attributes": attributes}
    return None
