"""The chart in the README."""

from collections.abc import Iterable

import matplotlib
from matplotlib.figure import Figure
from timing import Row

WIN, LOSS = "#2166ac", "#b2182b"


def draw(rows: Iterable[Row], path: str) -> None:
    """A bar for each row that has a label, from 1 to its speed-up."""
    shown = sorted((row for row in rows if row.label), key=lambda row: row.speedup)
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensord", "font.size": 10})
    figure = Figure(figsize=(8.5, 0.9 + 0.3 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(shown):
        wins = row.speedup >= 1
        axes.barh(place, row.speedup - 1, left=1, height=0.65, color=WIN if wins else LOSS)
        decimals = 0 if row.speedup >= 10 else 1 if row.speedup >= 2 else 2
        axes.annotate(
            f"{row.speedup:.{decimals}f}",
            (row.speedup, place),
            (4 if wins else -4, 0),
            textcoords="offset points",
            ha="left" if wins else "right",
            va="center",
        )
    axes.set_yticks(range(len(shown)), [row.label for row in shown])
    axes.set_xscale("log")
    axes.set_xlim(min(1, shown[0].speedup) / 2.5, shown[-1].speedup * 2.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("the peer's time over tensord's: right of 1, tensord is faster")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    figure.savefig(
        path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None
    )
