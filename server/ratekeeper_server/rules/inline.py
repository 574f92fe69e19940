"""Limits that come with a request."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from ratekeeper_server.model import Limit, join
from ratekeeper_server.rules.files.limit_spec import LimitSpec
from ratekeeper_server.rules.files.spec import check_fields
from ratekeeper_server.rules.values.attributes import CLIENT_IP, AttributeReader

_READER: Final = AttributeReader([])


def inline_limit(domain: str, settings: Mapping[str, str]) -> Limit:
    """Raises ValueError."""
    unnamed = settings.get("rate") or f"{settings.get('concurrency')} at once"
    spec = check_fields(LimitSpec, {"name": unnamed, "pausable": "true", **settings})
    counter = join(b"inline", domain.encode(), spec.name.encode())
    return spec.compile(counter, spec.name, domain=domain[:200], per=None)[0]


def inline_subject(pairs: Iterable[Any]) -> bytes:
    read = sorted((name, _READER.client(v)[1] if name == CLIENT_IP else v) for name, v in pairs)
    return join(*[part for pair in read for part in pair])
