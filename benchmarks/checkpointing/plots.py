"""The picture of docs/benchmarks.md."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.checkpointing.report import seconds
from benchmarks.checkpointing.systems import LOOKUPS, OURS
from benchmarks.checkpointing.trial import Figures

_OURS, _PEER = "#1f6feb", "#9aa4b2"
_TITLES = {"stall": "Stall", "lost": "Training lost", "durable": "Until durable"}


def systems(figures: Figures, path: Path) -> None:
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    names = sorted(figures, key=lambda name: (name != OURS, name != LOOKUPS))
    labels = [name.replace("`", "") for name in names]
    colors = [_OURS if name in (OURS, LOOKUPS) else _PEER for name in names]
    for axes, (key, title) in zip(figure.subplots(1, 3, sharey=True), _TITLES.items(), strict=True):
        values = [figures[name][key] for name in names]
        axes.bar_label(axes.barh(labels, values, color=colors), map(seconds, values), padding=3)
        axes.set(
            title=title, xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(names) - 0.5, -0.5)
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
