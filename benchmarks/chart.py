"""The README's chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path


def draw(rows: Sequence[tuple[str, str, float]], path: Path) -> None:
    """A bar for each label, the peer that it is compared with, and the speed-up."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorbackend", "font.size": 9})
    labels, peers, ratios = zip(*rows, strict=True)
    figure, axes = pyplot.subplots(figsize=(7.5, 1 + 0.21 * len(rows)), layout="constrained")
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x {peer}" for peer, ratio in zip(peers, ratios, strict=True)], padding=3)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(*ratios, 1) / 3, max(*ratios, 1) * 4), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("The fastest peer's time over tensorbackend's: further right is better")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
