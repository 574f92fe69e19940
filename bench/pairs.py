"""Compares two servers whose costs differ by less than the machine's speed drifts."""

import statistics
from collections.abc import Sequence


def added_cells(base: Sequence[float], other: Sequence[float]) -> list[str]:
    """Return both median costs, and the median of the rounds' ratios with its quartiles.

    Each round must be short, and measure one server right after the other.
    """
    added = [100 * (b / a - 1) for a, b in zip(base, other, strict=True)]
    low, middle, high = statistics.quantiles(added)
    return [
        f"{statistics.median(base):.1f}",
        f"{statistics.median(other):.1f}",
        f"{middle:+.1f}% ({low:+.1f} to {high:+.1f})",
    ]
