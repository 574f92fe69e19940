"""What one web request has met on its way through an application's limiters."""

from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any, Final, NamedTuple

from ratekeeper._base import BaseClient
from ratekeeper._codec import encode_earlier
from ratekeeper._reads import Filtered, Names
from ratekeeper._request_attributes import INNER_PATH, Cap, Wanted, wanted_by
from ratekeeper._responses import costs_in
from ratekeeper._types import Attributes, Decision
from ratekeeper.shared.bounds import MAX_EARLIER

PASSAGE: Final = "ratekeeper.passage"  # The scope or environ has the passage under this key.


class Passed(NamedTuple):
    """A check that has let the request through."""

    client: Any
    decision: Decision
    is_on_rules: bool = True
    inherited: Attributes | None = None  # Later checks of the same rules send these too.
    is_estimate: bool = False
    cost_names: Collection[str] = ()


class Passage:
    """Lets a request's limiters count it once, show one set of headers and share one response.

    The outermost middleware makes it, since only that one can read and strip Ratekeeper-Cost.
    """

    __slots__ = ("decisions", "is_reported", "passed")

    def __init__(self) -> None:
        self.decisions: list[Decision] = []  # The headers show the tightest of these.
        self.passed: list[Passed] = []
        self.is_reported = False

    def add(self, check: Passed) -> None:
        self.passed.append(check)
        self.decisions.append(check.decision)

    def on_rules_of(self, client: BaseClient) -> list[Passed]:
        """Return the checks so far that have met the same rules as this client's will."""
        service = service_of(client)
        return [
            each for each in self.passed if each.is_on_rules and service_of(each.client) == service
        ]

    def rule_check[R](
        self,
        client: BaseClient,
        read: Callable[[R, Wanted], dict[str, Any]],
        request: R,
        cap: Cap,
        own: Attributes | None,
    ) -> tuple[Filtered, bytes]:
        """Return the attributes of a check against the rules, and its further fields."""
        more = b""
        if self.passed and (earlier := self.on_rules_of(client)):
            more = encode_earlier([each.decision for each in earlier[-MAX_EARLIER:]])
            # Without the middleware's attributes, a limit `per` user would meet a second bucket.
            for each in reversed(earlier):
                own = {**each.inherited, **(own or {})} if each.inherited else own
        return Filtered(partial(_attributes, read, request, cap, own)), more

    def reports(self, stated: list[str]) -> Iterator[tuple[Any, Decision, dict[str, float]]]:
        """Yield, only once, each client and decision with its share of Ratekeeper-Cost's values.

        A cost that a check names or estimates is not also charged through an earlier check of the
        same rules.
        """
        if self.is_reported:
            return
        self.is_reported = True
        costs = costs_in(stated) if stated else {}
        left: dict[Hashable, dict[str, float]] = {}
        for check in reversed(self.passed):
            decision, share = check.decision, costs
            if costs and check.is_on_rules and not decision.degraded:
                service = service_of(check.client)
                share = left.get(service, costs)
                unnamed = {name: share[name] for name in share if name not in check.cost_names}
                left[service] = {} if check.is_estimate else unnamed
            if check.is_estimate and decision._used is not None:
                decision._used.update(share)  # Only a settlement can replace an estimate.
            if decision._ticket:
                yield check.client, decision, share


def service_of(client: BaseClient) -> Hashable:
    """Return what is equal for the clients that meet the same counts. Test doubles share none."""
    return (client.domain, *sorted(client._target.addresses)) if client._knows_rules else client


def _attributes[R](
    read: Callable[[R, Wanted], dict[str, Any]],
    request: R,
    cap: Cap,
    own: Attributes | None,
    names: Names,
) -> Attributes:
    sent = read(request, wanted_by(names, cap))
    if own:
        if "path" in own:
            sent.pop(INNER_PATH, None)
        sent.update(own)
    return sent
