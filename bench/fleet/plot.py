"""The scores, and their picture."""

from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"saltgate": "#0072b2", "vllm-router": "#e69f00", "Round robin": "#999999"}


@dataclass
class Score:
    hits: float
    """As a share of the pooled cache's."""
    prefill: float
    """As a multiple of the pooled cache's."""
    busiest: float
    """The busiest replica's requests over the mean."""
    mean_ms: float
    p99_ms: float
    """Of the time to the first token."""

    def __str__(self) -> str:
        return f"{self.hits:.1%} | {self.prefill:.2f} | {self.busiest:.2f} | {self.mean_ms:.0f} | {self.p99_ms:.0f}"


def draw(scores: dict[str, dict[str, Score]], path: Path) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.5 * len(scores)), layout="constrained")
    prefill, busiest = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for offset, (balancer, colour) in enumerate(COLOURS.items(), -1):
        if not any(balancer in row for row in scores.values()):
            continue
        places = [row + 0.28 * offset for row, found in enumerate(scores.values()) if balancer in found]
        column = [row[balancer] for row in scores.values() if balancer in row]
        bars = prefill.barh(places, [score.prefill for score in column], 0.26, color=colour, label=balancer)
        prefill.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        bars = busiest.barh(places, [score.busiest for score in column], 0.26, color=colour)
        busiest.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    prefill.set_yticks(range(len(scores)), list(scores))
    prefill.set_ylim(len(scores) - 0.4, -0.6)
    prefill.set_title("Prefill, as a multiple of one pooled cache's (less is better)", fontsize=10)
    busiest.set_title("Busiest replica over the mean (1 is even)", fontsize=10)
    for axes in (prefill, busiest):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, title="Model replicas")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "fleet"}):
        figure.savefig(path, metadata={"Date": None})
