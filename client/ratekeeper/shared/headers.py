"""The headers that tell an end user about a limit. The server sends the same ones."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, lcm
from urllib.parse import quote


@lru_cache(maxsize=16_384)
def _described(name: str, count: int, period_ms: int) -> tuple[str, str]:
    label = '"' + quote(name or "default", safe=" !#$&'()*+,/:;<=>?@[]", errors="replace") + '"'
    if not period_ms:
        return label, f'{label};q={count};qu="concurrent-requests"'
    window_ms = lcm(period_ms, 1000)  # The header states a window in whole seconds.
    return label, f"{label};q={count * (window_ms // period_ms)};w={window_ms // 1000}"


def limit_headers(
    name: str,
    count: int,
    period_ms: int,
    remaining: int,
    refill_after: float,
    retry_after: float | None,
) -> list[tuple[str, str]]:
    """Build the `RateLimit` and `RateLimit-Policy` headers, and `Retry-After` for a refusal.

    `refill_after` is the seconds until more of the limit is available. A caller that obeys the
    header spends at most `remaining` in that time, so the time until the limit is whole again
    would hold it back for too long. `retry_after` is None unless the request was refused, and 0
    if no wait would help.
    """
    label, policy = _described(name, count, period_ms)
    if retry_after is None:
        seconds = ceil(refill_after) if period_ms else 0
    else:
        seconds = max(ceil(retry_after or period_ms / 1000), 1)
    # Revision 12 of the IETF draft renamed r and t to a and w. Each reader ignores the other pair.
    state = (
        f"{label};r={remaining};t={seconds};a={remaining};w={seconds}"
        if seconds
        else f"{label};r={remaining};a={remaining}"
    )
    headers = [("RateLimit", state), ("RateLimit-Policy", policy)]
    if retry_after is not None:
        headers.append(("Retry-After", str(seconds)))
    return headers


def with_others(
    headers: Sequence[tuple[str, str]], others: Sequence[Sequence[tuple[str, str]]]
) -> tuple[tuple[str, str], ...]:
    """Add more limits to the first two headers, which are lists. All come from `limit_headers`."""
    listed = [
        (name, ", ".join([value, *(each[position][1] for each in others)]))
        for position, (name, value) in enumerate(headers[:2])
    ]
    return (*listed, *headers[2:])


def with_own(
    headers: Sequence[tuple[str, str]], own: Sequence[tuple[str, str]]
) -> Sequence[tuple[str, str]]:
    """Return the headers with a rule's own, which replace any of the same name."""
    if not own:
        return headers
    replaced = {name.lower() for name, _ in own}
    return [*(each for each in headers if each[0].lower() not in replaced), *own]
