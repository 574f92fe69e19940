"""Makes up a request that meets one of a domain's limits, for someone who has sent none yet."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Final

from ratekeeper_server.rules.matching.descriptor_tree import DescriptorTree
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.matching.matcher import Denied, TooLarge
from ratekeeper_server.rules.values.addresses import EVERYONE, address_text
from ratekeeper_server.rules.values.attributes import CLIENT_IP, Pair
from ratekeeper_server.rules.values.conditions import Choice
from ratekeeper_server.rules.values.templates import PARAM, Template

_MOST_TRIED: Final = 20
_ANY: Final = b"example"
# The address is one that is kept for documentation, so the request spends no real caller's count.
_USUAL: Final = {
    CLIENT_IP: b"192.0.2.1",
    b"remote_address": b"192.0.2.1",
    b"path": b"/example",
    b"method": b"GET",
}


def example_request(domain: LimitList | DescriptorTree) -> list[Pair] | None:
    """Return the attributes of a request. The matcher has confirmed that it meets a limit."""
    guesses = _for_list(domain) if isinstance(domain, LimitList) else _for_tree(domain)
    for pairs in islice(guesses, _MOST_TRIED):
        with suppress(Denied, TooLarge):
            (plan, _, _), _ = domain.match(pairs, None, 1)
            if plan.limits:
                return pairs
    return None


def _for_list(domain: LimitList) -> Iterator[list[Pair]]:
    allowed = [
        _value(CLIENT_IP, sources[0])
        for verdict, sources in domain.access
        if verdict == "allow" and sources and isinstance(sources[0], tuple)
    ]
    for rule in domain.rules:
        named = {name: _USUAL.get(name, _ANY) for name in rule.per if not name.startswith(PARAM)}
        named |= {name: min(_value(name, e) for e in each) for name, each in rule.when.items()}
        yield list(named.items())
        for address in _USUAL[CLIENT_IP], *allowed[:1]:
            yield list((named | {CLIENT_IP: address}).items())


def _for_tree(domain: DescriptorTree) -> Iterator[list[Pair]]:
    for branch, rule in domain.branches().items():
        if rule.limit:
            yield [(key, _value(key, value or b"*")) for key, value in branch]


def _value(name: bytes, choice: Choice) -> bytes:
    """Return a value that meets a choice."""
    if choice in (EVERYONE, b"*"):
        return _USUAL.get(name, _ANY)
    if isinstance(choice, tuple):
        return address_text(choice[0]).encode()
    text = choice.text.translate(None, b"{}") if isinstance(choice, Template) else choice
    if name == b"path":
        return b"/" + text.replace(b"*", _ANY).strip(b"/")
    return text.replace(b"*", _ANY)
