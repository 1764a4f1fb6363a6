"""Draws the README's chart."""

import json

from matplotlib import rc_context
from matplotlib.figure import Figure
from measure import Bench

PANELS = ["Whole pipelines", "Bare scans"]


def draw(bench: Bench, panel: str, ratios: dict[str, float]) -> None:
    """Records one panel's speed-up for each job, and draws the chart once every panel has been measured."""
    record = bench.folder / "chart.json"
    panels = (json.loads(record.read_text()) if record.exists() else {}) | {panel: ratios}
    record.write_text(json.dumps(panels))
    if set(panels) != set(PANELS):
        return
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    figure.suptitle("Times as fast as the fastest other tool, from CSV files to batches")
    for axes, title in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        jobs, speed_ups = list(panels[title]), list(panels[title].values())
        axes.bar_label(axes.barh(jobs, speed_ups, color="#d1495b"), fmt="%.1fx", padding=2)
        axes.axvline(1, color="#52606d", linewidth=1)
        axes.set(title=title, xticks=[1], xticklabels=["1x"], xlim=(0, 1.15 * max(speed_ups)))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text and ids are fixed, so that the file is small and changes only with the figures.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "colfeed"}):
        figure.savefig(bench.chart, metadata={"Date": None, "Creator": None})
