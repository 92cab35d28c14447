"""The picture for docs/fleet.md."""

from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"saltgate": "#0072b2", "vllm-router": "#e69f00", "Round robin": "#999999"}


@dataclass
class Score:
    hits: float  # as a share of the pooled cache's
    busiest: float  # the busiest replica's requests over the mean

    def __str__(self) -> str:
        return f"{self.hits:.0%} ({self.busiest:.2f})"


def draw(scores: dict[str, dict[str, Score]], path: Path) -> None:
    figure = Figure(figsize=(10, 1.2 + 0.62 * len(scores)), layout="constrained")
    hits, busiest = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for offset, (balancer, colour) in enumerate(COLOURS.items(), -1):
        places = [row + 0.28 * offset for row, found in enumerate(scores.values()) if balancer in found]
        column = [row[balancer] for row in scores.values() if balancer in row]
        bars = hits.barh(places, [100 * score.hits for score in column], 0.26, color=colour, label=balancer)
        hits.bar_label(bars, fmt="%.0f%%", padding=3, fontsize=8)
        bars = busiest.barh(places, [score.busiest for score in column], 0.26, color=colour)
        busiest.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    hits.set_yticks(range(len(scores)), list(scores))
    hits.set_ylim(len(scores) - 0.4, -0.6)
    hits.set_title("Cache hits, in % of one pooled cache's (more is better)", fontsize=10)
    busiest.set_title("Busiest replica over the mean (1 is even)", fontsize=10)
    for axes in (hits, busiest):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, title="Model replicas, eight unless stated")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "fleet"}):
        figure.savefig(path, metadata={"Date": None})
