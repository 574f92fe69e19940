"""Reads django-ratelimit's groups, keys, rates and methods."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any, Final

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.utils.module_loading import import_string

from ratekeeper import Limit
from ratekeeper._callbacks import refuse_async

type Key = str | Callable[[str, HttpRequest], Any] | None
type Rate = str | tuple[int, int] | Callable[[str, HttpRequest], Any] | None
type Methods = str | Sequence[str | None]

ALL: Final = (None,)
"""As `method`, this counts requests of every method."""
UNSAFE: Final = ["DELETE", "PATCH", "POST", "PUT"]
"""As `method`, this counts only the methods that change something."""

_RATE: Final = re.compile(r"(\d+)/(\d*)([smhd]?)")
_LEADING_ZEROS: Final = re.compile(r"\b0{1,2}(?=\d)")
_SECONDS: Final = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# The service takes nothing larger, and no caller can tell these from more.
_MAX_COUNT: Final = 10**14
_MAX_SECONDS: Final = 5 * 365 * 86_400


def imported(thing: Any) -> Any:
    return import_string(thing) if isinstance(thing, str) else thing


class Rule:
    """The arguments of one `ratelimit` decorator, checked."""

    def __init__(
        self,
        group: str | None,
        view: Callable[..., Any] | None,
        key: Key,
        rate: Rate,
        method: Methods,
    ) -> None:
        if group is None and view is None:
            raise ImproperlyConfigured("a rate limit needs a `group` or a view")
        self._group = _dotted_name(view) if group is None else group
        # A coroutine's text differs each time, so as a key it would limit nobody.
        refuse_async(key, "a `key`")
        refuse_async(rate, "a `rate`")
        self._key, self._rate = key, rate
        names = [method] if isinstance(method, str) else method
        self._methods = sorted(name.upper() for name in names if name)
        self._is_for_all = method == ALL

    @property
    def _is_rate_called(self) -> bool:
        return callable(self._rate) or (isinstance(self._rate, str) and "." in self._rate)

    @property
    def may_block(self) -> bool:
        """Whether `resolve` may run the application's code, or read the user from the database."""
        is_plain = isinstance(self._key, str) and (self._key == "ip" or ":" in self._key)
        return not is_plain or self._is_rate_called or callable(_address_source())

    def resolve(self, request: HttpRequest) -> tuple[dict[str, str], Limit, int] | None:
        """Return the attributes, the limit and its stated count, or None if it does not apply."""
        if not getattr(settings, "RATELIMIT_ENABLE", True):
            return None
        if not self._is_for_all and request.method not in self._methods:
            return None
        rate = imported(self._rate)(self._group, request) if self._is_rate_called else self._rate
        if rate is None:
            return None
        value = str(_value(self._key, self._group, request))
        attributes = {"group": self._group, "methods": " ".join(self._methods), "key": value}
        return attributes, *_limit(rate)


@lru_cache(maxsize=1024)
def _limit(rate: str | tuple[int, int]) -> tuple[Limit, int]:
    if isinstance(rate, tuple):
        count, seconds = rate
    elif found := _RATE.match(rate):
        count, seconds = int(found[1]), int(found[2] or 1) * _SECONDS[found[3]]
    else:
        raise ImproperlyConfigured(f"{rate!r} is not a rate such as 5/m or 100/5m")
    if seconds <= 0:
        raise ImproperlyConfigured(f"the period of the rate {rate!r} must be above 0")
    nearest = f"{int(min(max(count, 0), _MAX_COUNT))}/{min(seconds, _MAX_SECONDS)}s"
    return Limit(nearest, algorithm="fixed_window", count_denied=True), count


def _dotted_name(view: Any) -> str:
    view = getattr(view, "view_class", view.func if isinstance(view, partial) else view)
    owner = [type(view.__self__).__qualname__] if hasattr(view, "__self__") else []
    return ".".join([view.__module__, *owner, getattr(view, "__qualname__", type(view).__name__)])


def _value(key: Key, group: str, request: Any) -> Any:
    if callable(key):
        return key(group, request)
    if key == "user" or (key == "user_or_ip" and request.user.is_authenticated):
        return request.user.pk
    if key in ("ip", "user_or_ip"):
        return _network(request)
    kind, colon, name = (key or "").partition(":")
    if colon and kind in ("get", "post"):
        return getattr(request, kind.upper()).get(name, "")
    if colon and kind == "header":
        return request.META.get("HTTP_" + name.upper().replace("-", "_"), "")
    if "." in kind and not colon:
        function = import_string(kind)
        refuse_async(function, "a `key`")
        return function(group, request)
    raise ImproperlyConfigured(
        f"{key!r} is not a key; use ip, user, user_or_ip, get:X, post:X, header:X or a callable"
    )


def _address_source() -> Any:
    source = getattr(settings, "RATELIMIT_IP_META_KEY", None) or "REMOTE_ADDR"
    return import_string(source) if isinstance(source, str) and "." in source else source


def _bare_address(text: str) -> str:
    """Drop what proxies add to an address: quotes, a port, brackets, a zone and leading zeros."""
    text = text.strip().strip('"')
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    text = text.partition("%")[0]
    return text if ":" in text else _LEADING_ZEROS.sub("", text)


def _network(request: HttpRequest) -> str:
    source = _address_source()
    if not callable(source) and source != "REMOTE_ADDR" and source not in request.META:
        raise ImproperlyConfigured(f"RATELIMIT_IP_META_KEY: the request has no {source!r}")
    text = source(request) if callable(source) else request.META.get(source, "")
    try:
        # Of a list, only the last was written by our own proxy.
        address = ip_address(_bare_address(str(text).rpartition(",")[2]))
    except ValueError:
        return ""  # All unknown addresses share one bucket.
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    usual = {4: 32, 6: 64}[address.version]
    mask = getattr(settings, f"RATELIMIT_IPV{address.version}_MASK", usual)
    return str(ip_network((address, mask), strict=False))
