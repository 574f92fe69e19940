"""Draws the comparison with the peers."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.rig import Figures

_COLOURS = "#1f6feb", "#8b949e", "#d29922"


def draw(names: list[str], results: dict[tuple[str, int, int], list[Figures]], path: Path) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for position, name in enumerate(names):
        rates = [each[position].per_cpu_second / 1000 for each in results.values()]
        places = [row + position * 0.27 for row in range(len(rates))]
        bars = axes.barh(places, rates, 0.25, label=name, color=_COLOURS[position])
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    labels = [
        f"{shape}, {keys:,} key{'s' * (keys > 1)}, {count} descriptor{'s' * (count > 1)}"
        for shape, keys, count in results
    ]
    axes.set_yticks([row + (len(names) - 1) * 0.135 for row in range(len(labels))], labels)
    axes.invert_yaxis()
    axes.set_xlabel("thousands of decisions per CPU-second, server and Redis together")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
