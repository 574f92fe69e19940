"""Tells an operator of the attributes that no limit reads, and which so change nothing."""

from typing import NamedTuple

from ratekeeper_server.control.inline_limit import InlineLimit
from ratekeeper_server.rules.loader import Domain
from ratekeeper_server.rules.matching.limit_list import LimitList
from ratekeeper_server.rules.values import django_keys
from ratekeeper_server.rules.values.attributes import Pair
from ratekeeper_server.rules.values.loose_names import folded
from ratekeeper_server.text import quoted, text_of


class Unread(NamedTuple):
    """An attribute that is ignored, and the one that it seems to be a slip for."""

    name: str
    meant: str | None

    def __str__(self) -> str:
        hint = f"; did you mean {quoted(self.meant)}?" if self.meant else ""
        return f"no limit reads {quoted(self.name)}, so it is ignored{hint}"


def unread(pairs: list[Pair], domain: Domain | None, inline: list[InlineLimit]) -> list[Unread]:
    known = {name for each in inline for name in (*each.per, *dict(each.limit.site))}
    known |= set(domain.reads.names) if domain else set()
    has_views = any(each.is_view for each in inline)
    names = [
        text_of(name)
        for name, value in pairs
        if name not in known
        and not (has_views and django_keys.is_other_name(name))
        and not (isinstance(domain, LimitList) and domain.attributes([(name, value)]))
    ]
    by_stem = {_stem(text_of(each)): text_of(each) for each in sorted(known)} if names else {}
    return [Unread(name, by_stem.get(_stem(name))) for name in dict.fromkeys(names)]


def _stem(name: str) -> str:
    """Return a name without its kind and spelling, so that `X-Api-Key` is like its header."""
    return folded(name.rpartition(":")[2])
