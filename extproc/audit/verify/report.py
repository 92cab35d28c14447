"""The audit as one HTML page that needs no other file."""

import io
from collections.abc import Mapping
from importlib import resources
from importlib.metadata import version

import jinja2
import matplotlib
from matplotlib.figure import Figure

from extproc.audit.verify import judge
from extproc.audit.verify.results import Result, Timings

_ARMS = (
    ("never", "never sent", "#6b7280"),
    ("other", "other tenant's prompt", "#d55e00"),
    ("own", "own prompt", "#0072b2"),
)


def plot(panels: Mapping[str, Timings]) -> Figure:
    """One panel for each timing, with a dot for each request."""
    figure = Figure(figsize=(8, 0.5 + 1.35 * len(panels)), layout="constrained")
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, timings) in zip(all_axes, panels.items(), strict=True):
        for row, (arm, _, colour) in enumerate(_ARMS):
            times = getattr(timings, arm)
            heights = [row - 0.25 + 0.5 * index / len(times) for index in range(len(times))]
            axes.scatter(times, heights, s=16, color=colour, alpha=0.75, linewidths=0)
        axes.set_yticks(range(len(_ARMS)), [label for _, label, _ in _ARMS])
        axes.set_ylim(-0.6, len(_ARMS) - 0.4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.grid(axis="x", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[-1].set_xlim(left=0)
    all_axes[-1].set_xlabel("time to first token (ms)")
    return figure


def render(result: Result) -> str:
    svg = io.StringIO()
    if panels := {f"{check.name}: {check.verdict}": check.timings for check in result.cache if check.timings}:
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            plot(panels).savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    drawing = "".join(svg.getvalue().partition("<svg")[1:])
    return str(template.render(result=result, svg=drawing, judge=judge, version=version("saltgate")))
