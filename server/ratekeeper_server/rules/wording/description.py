"""Puts compiled rules back into the words of a rule file."""

from collections import Counter
from dataclasses import replace
from typing import Final

from ratekeeper.shared.pacing import QUEUE_LENGTH
from ratekeeper_server.model import UNITS_US, Algorithm, Limit, Response
from ratekeeper_server.rules.values.addresses import EVERYONE, IPV4, Network, address_text
from ratekeeper_server.rules.values.conditions import Choice, Choices, When
from ratekeeper_server.text import listing, text_of

_LETTERS: Final = {"d": "day", "h": "hour", "m": "minute", "s": "second"}


def name_of(limit: Limit) -> str:
    """Name a limit for people. A descriptor's name may be missing or shared, so add its label."""
    return limit.label if limit.name in ("", limit.label) else f"{limit.name} ({limit.label})"


def duration_text(duration_us: int) -> str:
    for letter, unit in _LETTERS.items():
        if duration_us % UNITS_US[unit] == 0:
            return f"{duration_us // UNITS_US[unit]}{letter}"
    return f"{duration_us // 1000}ms"


def rate_text(limit: Limit, count: int) -> str:
    """Write the rate that has this count in the limit's period, such as `100/m`."""
    months = limit.calendar.months if limit.calendar else 0
    period = f"{months}mo" if months else duration_text(limit.period_us)
    period = period[1:] if period[0] == "1" and period[1].isalpha() else period
    return f"{limit.amount(count):.15g}/{period}"


def settings_of(limit: Limit) -> dict[str, object]:
    """Return a limit's algorithm, and those of its settings that are not at their default."""
    size = limit.size + limit.reserved
    settings: dict[str, object] = {"concurrency": size}
    if limit.algorithm is not Algorithm.semaphore:
        settings = {"rate": rate_text(limit, limit.count), "algorithm": limit.algorithm.name}
    others = {
        "burst": limit.amount(_burst(limit, size)),
        "starts": limit.calendar and limit.calendar.day > 1 and limit.calendar.day,
        "counts": limit.counts,
        "decimals": limit.decimals,
        "count_on": _statuses_text(limit.count_on),
        "refund_on": _statuses_text(limit.refund_on),
        "reset_on": _statuses_text(limit.reset_on),
        "timezone": limit.calendar and limit.calendar.zone,
        "lease": limit.lease_us and duration_text(limit.lease_us),
        "cost": limit.amount(limit.fixed_cost),
        "reserved_for_others": limit.amount(limit.reserved),
        "block_for": " then ".join(
            map(duration_text, filter(None, limit.growing_bans_us or [limit.block_us]))
        ),
        "pausable": limit.pausable and not limit.source,  # Every inline limit is.
        "count_denied": limit.count_denied,
        "shadow": limit.shadow,
        "quota_mode": limit.quota,
        "on_failure": limit.on_failure.name != "error" and limit.on_failure.name,
        "response": _response(limit.response),
    }
    return settings | {key: value for key, value in others.items() if value}


def _burst(limit: Limit, size: int) -> int:
    """Return the burst as a rule would state it, or 0 for the default."""
    if limit.algorithm is Algorithm.leaky_bucket:
        return max(size - limit.unit, 0)
    return size if limit.algorithm is Algorithm.token_bucket and size != limit.count else 0


def _statuses_text(statuses: frozenset[int]) -> str:
    hundreds = Counter(status // 100 for status in statuses)
    texts = {f"{n // 100}xx" if hundreds[n // 100] == 100 else str(n) for n in statuses}
    return " ".join(sorted(texts))


def _response(response: Response) -> str | int | None:
    if response == Response():
        return None
    return "drop" if response.drop else response.status


def settings_text(settings: dict[str, object]) -> str:
    """Write settings in one line, such as `100/m, token_bucket, burst 20`."""
    return ", ".join(
        key if value is True else str(value) if key in ("rate", "algorithm") else f"{key} {value}"
        for key, value in settings.items()
    )


def is_paced(limit: Limit) -> bool:
    """Return whether a client made the limit from a vendor's rate, so its size means nothing."""
    is_queue = bool(limit.source) and limit.algorithm is Algorithm.leaky_bucket
    return is_queue and limit.count > 0 and _burst(limit, limit.size) == QUEUE_LENGTH


def terms_text(limit: Limit) -> str:
    """Return a limit's settings for an operator, and a vendor's as the pace that they make."""
    settings = settings_of(limit)
    if not is_paced(limit):
        seconds, margin_us = divmod(limit.period_us, 1_000_000)
        # A vendor's limit has a margin, and `5000/d 250ms` reads better than `5000/86400250ms`.
        if "rate" in settings and seconds >= 60 and margin_us:
            whole = rate_text(replace(limit, period_us=seconds * 1_000_000), limit.count)
            settings["rate"] = f"{whole} {duration_text(margin_us)}"
        return settings_text(settings)
    gap = duration_text(max(round(limit.period_us // limit.count, -3), 1000))
    others = {k: v for k, v in settings.items() if k not in ("rate", "algorithm", "burst")}
    return settings_text({"paced, a call every": gap, **others})


def condition_text(condition: When) -> str:
    """Return a `when` or an `unless` in words, such as `method is POST and path is /login`."""
    return " and ".join(f"{text_of(n)} is {choices_text(n, c)}" for n, c in condition.items())


def source_text(source: Network | str) -> str:
    """Return a network of an access list, or the file that has some."""
    return f"file {source}" if isinstance(source, str) else _network_text(source)


def choices_text(name: bytes, choices: Choices) -> str:
    if name == b"path":  # A path is kept both with and without its final slash.
        twins = {each + b"/" for each in choices if isinstance(each, bytes) and each}
        choices -= {b"", *twins}
    return listing(sorted(map(_choice_text, choices)), " or ")


def _choice_text(choice: Choice) -> str:
    if isinstance(choice, tuple):
        return _network_text(choice)
    return text_of(choice if isinstance(choice, bytes) else choice.text)


def _network_text(network: Network) -> str:
    if network == EVERYONE:
        return "all"
    first, end = network
    width = 32 if first >= IPV4 else 128
    return f"{address_text(first)}/{width + 1 - (end - first).bit_length()}"
