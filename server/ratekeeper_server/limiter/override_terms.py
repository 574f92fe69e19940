"""What an override makes of a limit."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from math import inf
from typing import NamedTuple

from ratekeeper_server.model import MAX_COST, Algorithm, Limit, OnFailure
from ratekeeper_server.rules.files.limit_settings import LimitSettings
from ratekeeper_server.rules.files.spec import check_fields


class Terms(NamedTuple):
    """What an override gives its caller: a rate, a concurrency, an exemption or a block."""

    rate: str | None = None
    burst: int | None = None
    concurrency: int | None = None
    exempt: bool = False
    block: bool = False


type Stack = tuple[tuple[Terms, float], ...]
"""A caller's stack has terms and their end. The first is in force, and the others outlast it."""


@lru_cache(maxsize=16_384)
def overridden(limit: Limit, stack: Stack) -> Limit:
    """Raises ValueError if the terms in force do not fit this kind of limit."""
    terms, _ = stack[0]
    if terms.exempt or terms.block:
        return _uncounted(limit, stack)
    if terms.rate is None:
        return with_terms(limit, terms)
    # The limit goes on counting beneath the override, and so do the rates that will return.
    layers = {b"": limit}
    for height, (older, _) in enumerate(reversed(stack[1:])):
        if older.rate is not None:
            with suppress(ValueError):
                lower = _as_layer(limit, older, height)
                # Of two limits that share a key, the larger keeps all that either needs.
                layers[lower.layer] = max(layers.get(lower.layer, lower), lower, key=_size)
    top = _as_layer(limit, terms, len(stack) - 1)
    layers.pop(top.layer, None)
    # A bucket beneath must be able to hold what the one above admits.
    most = max(map(_size, (top, *layers.values())))
    beneath = [replace(each, follows=True, reserved=most - each.size) for each in layers.values()]
    return replace(top, beneath=tuple(reversed(beneath)))


def _size(limit: Limit) -> int:
    return limit.size + limit.reserved


def _as_layer(limit: Limit, terms: Terms, height: int) -> Limit:
    """Return a limit on an override's terms, with a layer if it cannot share the limit's key.

    A window's count holds for any limit with its period, but a bucket's for only one rate.
    """
    own = with_terms(limit, terms)
    if limit.algorithm.is_bucket:
        return replace(own, layer=b".%d" % height)
    if (own.period_us, own.calendar) == (limit.period_us, limit.calendar):
        return own
    window = repr((own.period_us, own.calendar and tuple(own.calendar))).encode()
    return replace(own, layer=b"." + blake2b(window, digest_size=4).hexdigest().encode())


def _uncounted(limit: Limit, stack: Stack) -> Limit:
    """Exempt or block under another counter, so that the caller's use is still there afterwards."""
    is_exempt = stack[0][0].exempt
    blocked_until = 0.0
    for terms, end in stack:
        if not terms.block:
            break
        blocked_until = end
    return replace(
        limit,
        counter=b"overridden",
        override="exempt" if is_exempt else "block",
        size=MAX_COST if is_exempt else 0,
        reserved=0,
        shadow=is_exempt,
        on_failure=OnFailure.deny,
        block_us=0,
        pausable=False,
        blocked_until=0 if blocked_until == inf else blocked_until,
        quota=limit.quota and is_exempt,  # It stays a quota if it is one that has room.
        peer=False,
        count_denied=False,
    )


@lru_cache(maxsize=1024)
def with_terms(limit: Limit, terms: Terms) -> Limit:
    """Return the limit with another rate or concurrency. Raises ValueError if that does not fit."""
    if (terms.rate is None) != (limit.algorithm is Algorithm.semaphore):
        wanted = "a rate" if terms.rate is None else "a concurrency"
        raise ValueError(f"this limit takes {wanted}")
    size = _size(limit)
    settings = {"rate": terms.rate, "burst": terms.burst, "concurrency": terms.concurrency}
    if terms.rate is not None:
        settings["algorithm"] = limit.algorithm.name
    given = {key: str(value) for key, value in settings.items() if value is not None}
    given["decimals"] = str(limit.decimals)
    own = _compiled(**given)
    if limit.calendar:
        with suppress(ValueError):  # The new period may be one that no calendar has.
            own = _compiled(**given, timezone=limit.calendar.zone)
    if own.calendar and own.calendar.months and limit.calendar:
        own = replace(own, calendar=own.calendar._replace(day=limit.calendar.day))
    if limit.has_burst and terms.burst is None and own.size:
        # A lower rate must not bring a larger burst.
        is_queue = limit.algorithm is Algorithm.leaky_bucket
        own = replace(own, size=size if is_queue else min(size, own.size))
    reserved = own.size * limit.reserved // size if limit.reserved else 0
    return replace(
        limit,
        override="rate",
        size=own.size - reserved,
        reserved=reserved,
        count=own.count,
        period_us=own.period_us,
        calendar=own.calendar,
    )


@lru_cache(maxsize=256)  # An import or a listing has the same few terms for thousands of callers.
def _compiled(**settings: str) -> Limit:
    spec = check_fields(LimitSettings, settings)
    spec.check_settings()
    return spec.compile(b"", "")[0]
