"""Limits that come with a request."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from ratekeeper_server.model import INLINE, Algorithm, Limit, join, split
from ratekeeper_server.rules.files.limit_spec import LimitSpec
from ratekeeper_server.rules.files.spec import check_fields
from ratekeeper_server.rules.values.attributes import CLIENT_IP, AttributeReader, Pair
from ratekeeper_server.rules.values.django_keys import KEY, TEXT, form_of
from ratekeeper_server.text import text_of

_READER: Final = AttributeReader([])
_DJANGO: Final = b"group", KEY, b"methods"
_FASTAPI: Final = CLIENT_IP, b"route"
# A route has its path's template, which may be empty, its name, and perhaps its methods and module.
_ROUTE: Final = re.compile(rb"(?P<path>/\S*|) (?P<name>\S+).*")
_LONGEST_SITE: Final = 400


class Use(NamedTuple):
    """One way in which applications use an inline limit. It has none of a caller's values."""

    limit: Limit
    names: tuple[bytes, ...]  # These are all the attributes, the site's too, in sorted order.
    form: str = TEXT  # The key of a Django view had this form.

    def record(self) -> bytes:
        site = join(*[part for pair in self.limit.site for part in pair])
        return join(self.limit.source, site, join(*self.names), self.form.encode())

    @classmethod
    def read(cls, record: bytes) -> Use:
        """Raises ValueError."""
        source, site, names, form = split(record)
        domain, *settings = [each.decode() for each in split(source)]
        limit = inline_limit(domain, dict(_in_pairs(settings)))
        if site:
            limit = _at_site(limit, _in_pairs(split(site)))
        return cls(limit, tuple(split(names)), form.decode())


def inline_limit(domain: str, settings: Mapping[str, str]) -> Limit:
    """Raises ValueError."""
    unnamed = settings.get("rate") or f"{settings.get('concurrency')} at once"
    spec = check_fields(LimitSpec, {"name": unnamed, "pausable": "true", **settings})
    counter = join(b"inline", domain.encode(), spec.name.encode())
    source = join(domain.encode(), *[part.encode() for pair in settings.items() for part in pair])
    label = INLINE + spec.name
    return spec.compile(
        counter, spec.name, domain=domain[:200], label=label, per=None, source=source
    )[0]


def inline_subject(pairs: Iterable[Any]) -> bytes:
    read = sorted((name, _READER.client(v)[1] if name == CLIENT_IP else v) for name, v in pairs)
    return join(*[part for pair in read for part in pair])


def use_of(limit: Limit, pairs: Sequence[Any]) -> Use:
    """Return how a request uses its limit.

    Django's decorator and the FastAPI dependency put the view or route among the attributes. It
    becomes the limit's site, so that operators see a limit for each, and need not type it.
    """
    ordered = sorted(pairs)
    names = tuple([name for name, _ in ordered])
    if names == _DJANGO and limit.count_denied and limit.algorithm is Algorithm.fixed_window:
        group, key, methods = ordered
        if len(group[1]) + len(methods[1]) <= _LONGEST_SITE:
            return Use(_at_site(limit, (group, methods)), names, form_of(key[1]))
    elif names == _FASTAPI:
        route = ordered[1]
        if len(route[1]) <= _LONGEST_SITE and _ROUTE.fullmatch(route[1]):
            return Use(_at_site(limit, (route,)), names)
    return Use(limit, names)


def route_part(limit: Limit, part: Literal["path", "name"]) -> bytes | None:
    """Return the path or the name of a limit's route, since an operator seldom knows both."""
    found = _ROUTE.fullmatch(dict(limit.site).get(b"route", b""))
    return found[part] if found else None


@lru_cache(maxsize=4096)
def _at_site(limit: Limit, site: tuple[Pair, ...]) -> Limit:
    place = " ".join([text_of(value) for _, value in site if value])
    return replace(limit, site=site, label=f"{limit.label} at {place}")


def _in_pairs(parts: list[Any]) -> tuple[tuple[Any, Any], ...]:
    return tuple(zip(parts[::2], parts[1::2], strict=True))
