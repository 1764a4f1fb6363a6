"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(seconds: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`seconds` has each workload's time for each reader."""
    figure = Figure(figsize=(10, 1.6), layout="constrained")
    figure.suptitle("Seconds from CSV to batches of tensors, beside the fastest other reader")
    for axes, (workload, times) in zip(figure.subplots(1, len(seconds)), seconds.items(), strict=True):
        fastest = sorted(times, key=times.__getitem__)
        colours = ["#d1495b" if name == "colfeed" else "#9aa5b1" for name in fastest]
        axes.bar_label(
            axes.barh(fastest, [times[name] for name in fastest], color=colours), fmt="%.2f", padding=2
        )
        axes.set(title=workload, xticks=[], xlim=(0, 1.4 * times[fastest[-1]]))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text and ids are fixed, so that the file is small and changes only with the figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "colfeed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
